//! A process's peak of memory, without the program's own code, of which a debug build has much.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use super::Process;

/// The kernel's peak includes the code, whose pages it may have evicted since. Subtracting only what is
/// resident at the end would count those as the program's memory, so this samples the most that there were.
pub(crate) struct Memory {
    id: u32,
    most_code: Arc<AtomicU64>,
}

impl Memory {
    pub(crate) fn watch(process: &Process) -> Self {
        let (id, most_code) = (process.id(), Arc::new(AtomicU64::new(0)));
        let shared = Arc::downgrade(&most_code);
        std::thread::spawn(move || {
            while let Some((most, code)) = shared.upgrade().zip(kibibytes(id, "RssFile:")) {
                most.fetch_max(code, Ordering::Relaxed);
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        Self { id, most_code }
    }

    pub(crate) fn peak_mebibytes(&self) -> u64 {
        let read = |name| kibibytes(self.id, name).expect("the process still runs");
        let code = read("RssFile:").max(self.most_code.load(Ordering::Relaxed));
        (read("VmHWM:") - code) / 1024
    }
}

fn kibibytes(id: u32, name: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    status.split_once(name)?.1.split_whitespace().next()?.parse().ok()
}
