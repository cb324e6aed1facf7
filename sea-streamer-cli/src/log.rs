//! The log on stderr.

use std::io::{IsTerminal, stderr};

use tracing::Level;
use tracing_subscriber::{filter::filter_fn, fmt, prelude::*};

/// Spans would repeat the command's own arguments on each line, so only `-v` shows them.
pub(crate) fn init(is_verbose: bool) {
    let level = if is_verbose { Level::DEBUG } else { Level::INFO };
    let filter = filter_fn(move |site| *site.level() <= level && (is_verbose || site.is_event()));
    let log = tracing_subscriber::registry().with(filter.with_max_level_hint(level));
    let lines = fmt::layer().with_writer(|| crate::progress::Stderr).with_target(false);
    // A person at a terminal knows what time it is.
    match stderr().is_terminal() {
        true => log.with(lines.without_time()).init(),
        false => log.with(lines).init(),
    }
}
