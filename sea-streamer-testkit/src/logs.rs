//! Gives each test the log of its own threads.

use std::{cell::RefCell, io, sync::Arc, sync::Once};

use parking_lot::Mutex;

thread_local! {
    static CURRENT: RefCell<Option<Log>> = const { RefCell::new(None) };
}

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
        match CURRENT.try_with(|log| log.borrow().clone()) {
            Ok(Some(log)) => log.0.lock().push_str(&text),
            _ => ELSEWHERE.lock().push_str(&text),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
