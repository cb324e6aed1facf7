//! The progress bar for finite work. A run has one at most, and only if stderr is a terminal.

use std::{
    io::{self, IsTerminal, Read, Seek},
    sync::OnceLock,
};

use indicatif::{ProgressBar, ProgressStyle};
use sea_streamer::{Capability, ConsumerOptions, Mode, Result, Streamer, backend::Subscription};

use crate::extent::{end_of, shards_of};

const MESSAGES: &str = "{wide_bar} {human_pos}/{human_len} messages, {rate}/s, {eta} left";
const BYTES: &str = "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

static BAR: OnceLock<ProgressBar> = OnceLock::new();

/// Messages that scroll by on the same terminal are progress enough.
pub(crate) fn is_wanted(writes_stdout: bool) -> bool {
    io::stderr().is_terminal() && !(writes_stdout && io::stdout().is_terminal())
}

fn show(total: u64, template: &str) {
    let Ok(style) = ProgressStyle::with_template(template) else { return };
    let rate = |state: &indicatif::ProgressState, text: &mut dyn std::fmt::Write| {
        _ = write!(text, "{}", indicatif::HumanCount(state.per_sec() as u64));
    };
    BAR.get_or_init(|| ProgressBar::new(total).with_style(style.with_key("rate", rate))).tick();
}

pub(crate) fn advance(by: usize) {
    BAR.get().into_iter().for_each(|bar| bar.inc(by as u64));
}

pub(crate) fn clear() {
    BAR.get().into_iter().for_each(ProgressBar::finish_and_clear);
}

/// Stderr, with the bar kept below what is written.
pub(crate) struct Stderr;

impl io::Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let write = || io::stderr().write_all(line).map(|()| line.len());
        BAR.get().map_or_else(write, |bar| bar.suspend(write))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Stdin, with each byte counted as progress.
pub(crate) struct Stdin;

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        io::stdin().read(buffer).inspect(|&count| advance(count))
    }
}

/// Shows the bar if stdin is a file.
pub(crate) fn follow_stdin() {
    #[cfg(unix)]
    let handle = std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned();
    #[cfg(windows)]
    let handle = std::os::windows::io::AsHandle::as_handle(&io::stdin()).try_clone_to_owned();
    if let Ok(mut file) = handle.map(std::fs::File::from)
        && let Some(found) = file.metadata().ok().filter(std::fs::Metadata::is_file)
    {
        show(found.len().saturating_sub(file.stream_position().unwrap_or(0)), BYTES);
    }
}

/// Shows the bar if such a consumer has an end, or a `limit` of messages.
pub(crate) async fn follow_reading(
    streamer: &impl Streamer,
    options: &ConsumerOptions,
    limit: Option<usize>,
) {
    // Whatever is wrong here, the consumer reports.
    let unread = unread(streamer, options).await.ok().flatten();
    if let Some(total) = unread.into_iter().chain(limit.map(|limit| limit as u64)).min() {
        show(total, MESSAGES);
    }
}

async fn unread(streamer: &impl Streamer, options: &ConsumerOptions) -> Result<Option<u64>> {
    let backend = streamer.backend();
    let subscription = Subscription::of(&*backend, options.clone())?;
    let end = end_of(&subscription).filter(|_| streamer.capabilities().has(Capability::Replay));
    let Some(end) = end else { return Ok(None) };
    let shards = shards_of(&*backend, &subscription).await?;
    let Subscription { mode, group, from, .. } = subscription;
    if shards.is_empty() {
        return Ok(None);
    }
    let mut starts = backend.locate(&shards, from).await?;
    if mode != Mode::RealTime {
        let stored = backend.positions(&group, &shards).await?;
        starts.iter_mut().zip(stored).for_each(|(start, stored)| *start = stored.unwrap_or(*start));
    }
    let ends = backend.locate(&shards, end).await?;
    Ok(starts.into_iter().zip(ends).map(|(start, end)| start.distance_to(end)).sum())
}
