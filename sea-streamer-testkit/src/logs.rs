//! Gives each test the log of its own threads.

use std::{
    cell::RefCell,
    io,
    sync::{Arc, Once, Weak},
};

use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};

thread_local! {
    static CURRENT: RefCell<Option<Log>> = const { RefCell::new(None) };
}

static BY_RUNTIME: Mutex<Vec<(Id, Weak<Mutex<String>>)>> = Mutex::new(Vec::new());

/// What threads that belong to no test have logged, such as those of a client library.
pub(crate) static ELSEWHERE: Mutex<String> = Mutex::new(String::new());

#[derive(Clone, Debug, Default)]
pub(crate) struct Log(Arc<Mutex<String>>);

impl Log {
    /// One global subscriber serves all tests, because `tracing` caches a call site's interest globally.
    pub(crate) fn capture_this_thread(&self) {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| _ = tracing_subscriber::fmt().with_writer(|| Router).try_init());
        CURRENT.set(Some(self.clone()));
    }

    /// Also covers the library's own pools, whose threads enter the runtime while they work for it.
    pub(crate) fn capture_runtime(&self, runtime: &Handle) {
        let mut logs = BY_RUNTIME.lock();
        logs.retain(|(_, log)| log.strong_count() > 0);
        logs.push((runtime.id(), Arc::downgrade(&self.0)));
    }

    fn current() -> Option<Self> {
        CURRENT.try_with(|log| log.borrow().clone()).ok().flatten().or_else(|| {
            let runtime = Handle::try_current().ok()?.id();
            BY_RUNTIME.lock().iter().find(|(id, _)| *id == runtime)?.1.upgrade().map(Self)
        })
    }

    pub(crate) fn text(&self) -> String {
        self.0.lock().clone()
    }
}

struct Router;

impl io::Write for Router {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        // The test harness shows this if the test fails.
        eprint!("{text}");
        match Log::current() {
            Some(log) => log.0.lock().push_str(&text),
            None => ELSEWHERE.lock().push_str(&text),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
