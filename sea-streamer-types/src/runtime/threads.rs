//! A bounded pool for calls that block.

use std::time::Duration;

use futures::future::Either;
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::AbortHandle,
};

use crate::{Error, ErrorKind, Result, backend::off_runtime, runtime::simulation};

const IDLE_THREAD_KEPT_FOR: Duration = Duration::from_secs(2);

/// Threads that start when they are needed, up to a limit, and end when they are idle.
///
/// The program's own blocking pool grows to 512 threads, and keeps the program from ending until a call
/// to a dead server has timed out. So this is the blocking pool of a runtime that does nothing else.
#[derive(Debug)]
pub struct Threads(Option<Runtime>);

/// Takes a call out of the queue when its caller gives up, so that the queue holds one for each caller.
struct Withdraw(AbortHandle);

impl Drop for Withdraw {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Threads {
    /// # Errors
    /// The system's.
    pub fn new(name: &str, most: usize) -> Result<Self> {
        let pool = Builder::new_current_thread()
            .thread_name(name)
            .max_blocking_threads(most)
            .thread_keep_alive(IDLE_THREAD_KEPT_FOR)
            .build();
        let failed =
            |cause| Error::new(ErrorKind::Backend, "cannot make a pool").with_source(cause);
        pool.map(|pool| Self(Some(pool))).map_err(failed)
    }

    /// Starts `call` as soon as a thread is free. Once it has started, it runs to its end.
    ///
    /// # Errors
    /// The call's own, or [`Backend`](ErrorKind::Backend) if it panicked.
    pub fn run<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
        &self,
        call: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F> {
        let Some(pool) = self.0.as_ref().filter(|_| simulation::now().is_none()) else {
            return Either::Left(off_runtime(call));
        };
        // A user's function may look for the runtime, and must find the program's.
        let program = Handle::try_current().ok();
        let running = pool.spawn_blocking(move || {
            let _entered = program.as_ref().map(Handle::enter);
            call()
        });
        let withdraw = Withdraw(running.abort_handle());
        Either::Right(async move {
            let _withdraw = withdraw;
            running.await.map_err(|_| Error::new(ErrorKind::Backend, "a blocking call panicked"))?
        })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(pool) = self.0.take() {
            pool.shutdown_background();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, sync::mpsc, thread};

    use super::*;

    fn in_a_runtime(test: impl Future<Output = ()>) {
        Builder::new_current_thread().build().unwrap().block_on(test);
    }

    #[test]
    fn many_calls_share_few_threads() {
        in_a_runtime(async {
            let threads = Threads::new("test", 3).unwrap();
            let calls = (0..200).map(|_| threads.run(|| Ok(thread::current().id())));
            let used = futures::future::try_join_all(calls).await.unwrap();
            assert!(HashSet::<_>::from_iter(used).len() <= 3);
        });
    }

    #[test]
    fn a_call_that_is_given_up_in_the_queue_never_runs() {
        in_a_runtime(async {
            let threads = Threads::new("test", 1).unwrap();
            let ((open, gate), (tell, told)) = (mpsc::channel::<()>(), mpsc::channel());
            let _first = threads.run(move || Ok(gate.recv()));
            drop(threads.run(move || Ok(tell.send(()))));
            drop(open);
            threads.run(|| Ok(())).await.unwrap();
            assert!(told.recv().is_err());
        });
    }

    #[test]
    fn a_call_finds_the_programs_runtime() {
        in_a_runtime(async {
            let (threads, program) = (Threads::new("test", 1).unwrap(), thread::current().id());
            let spawned = threads.run(|| Ok(tokio::spawn(async { thread::current().id() })));
            assert_eq!(spawned.await.unwrap().await.unwrap(), program);
        });
    }
}
