//! All that happens in the run on this thread: what the programs do and log, and what is done to them.

use std::{
    cell::RefCell,
    fmt::{Display, Write as _},
    io,
    time::Duration,
};

use sea_streamer_tests::history::{Event, Id};
use tracing_subscriber::filter::LevelFilter;

use crate::programs::Role;

#[derive(Default)]
pub(crate) struct Journal {
    text: String,
    now: Duration,
    /// The program that is taking its step, and its number.
    speaker: Option<(Role, u32)>,
    /// A path that differs from run to run.
    directory: String,
    pub(crate) events: Vec<Event>,
    /// What the work queue has delivered, in no particular order.
    pub(crate) worked: Vec<Id>,
    pub(crate) reports: Vec<Report>,
    /// Whether a topology has reported that its repartitioning was trimmed before it was read.
    pub(crate) has_missed_a_repartitioning: bool,
}

/// A program's report of a loss.
pub(crate) struct Report {
    pub(crate) role: Role,
    pub(crate) instance: u32,
    pub(crate) shard: Option<u32>,
    pub(crate) at: Duration,
}

thread_local! {
    static JOURNAL: RefCell<Journal> = RefCell::default();
}

pub(crate) fn with<T>(look: impl FnOnce(&mut Journal) -> T) -> T {
    JOURNAL.with_borrow_mut(look)
}

pub(crate) fn begin() {
    JOURNAL.take();
}

pub(crate) fn take_text() -> String {
    JOURNAL.take().text
}

pub(crate) fn hide(directory: &std::path::Path) {
    with(|journal| journal.directory = directory.display().to_string());
}

pub(crate) fn set_scene(now: Duration, speaker: Option<(Role, u32)>) {
    with(|journal| (journal.now, journal.speaker) = (now, speaker));
}

pub(crate) fn note(what: impl Display) {
    with(|Journal { text, now, speaker, directory, .. }| {
        let what = what.to_string();
        let what = if directory.is_empty() { what } else { what.replace(&*directory, "DISK") };
        let who = speaker.map_or("-".to_owned(), |(role, number)| format!("{role:?} {number}"));
        _ = writeln!(text, "{:8.2} {who}: {what}", now.as_secs_f64());
    });
}

pub(crate) fn record(event: Event) {
    note(event);
    with(|journal| journal.events.push(event));
}

pub(crate) fn report_loss(shard: Option<u32>) {
    with(|journal| {
        if let Some((role, instance)) = journal.speaker {
            journal.reports.push(Report { role, instance, shard, at: journal.now });
        }
    });
}

/// Processors and topologies report a loss in the log, as an error with the field `shard`.
pub(crate) fn capture_logs() {
    let logs = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).with_target(false);
    logs.without_time().with_writer(|| Log).init();
}

struct Log;

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        let line = line.trim();
        if line.starts_with("ERROR") {
            let is_one = line.contains("trimmed") && line.contains(".repartition");
            with(|journal| journal.has_missed_a_repartitioning |= is_one);
            report_loss(line.rsplit_once(" shard=").and_then(|(_, shard)| shard.parse().ok()));
        }
        note(line);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
