//! Typed access to a URL's options, and the refusal of unknown ones.

use std::time::Duration;

use bytesize::ByteSize;

use super::StreamUrl;
use crate::{Error, Position, Result, Until};

pub(crate) const CONSUMER_OPTIONS: &[&str] = &[
    "ack",
    "advertise",
    "assign",
    "balance",
    "commit_interval",
    "dead_letter",
    "finish",
    "from",
    "group",
    "guarantee",
    "handover",
    "idle",
    "lease",
    "match",
    "max_ahead",
    "max_unacked",
    "mode",
    "on_failure",
    "prefetch",
    "retry",
    "retry_delays",
    "settle",
    "silence",
    "state",
    "state_cache",
    "state_dir",
    "until",
];
pub(crate) const PRODUCER_OPTIONS: &[&str] = &["buffer", "delivery_timeout"];
const SHARED_OPTIONS: &[&str] = &["close_timeout", "shards"];

/// Far above any real timeout, and low enough that no deadline overflows.
const LONGEST_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A type that a URL option can have.
pub trait OptionValue: Sized {
    /// Reads the option's text.
    ///
    /// # Errors
    /// One that says what would be right.
    fn parse(text: &str) -> Result<Self>;
}

impl StreamUrl {
    /// The option called `name`, if the URL has it.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if its value is not a `T`.
    pub fn option<T: OptionValue>(&self, name: &str) -> Result<Option<T>> {
        let Some((_, text)) = self.options().find(|(candidate, _)| *candidate == name) else {
            return Ok(None);
        };
        (T::parse(text).map(Some)).map_err(|error| error.context(format_args!("option {name}")))
    }

    /// Refuses any option that is neither common to all backends, nor in `own`, nor `passed_on`.
    pub(crate) fn check_options(
        &self,
        own: &[&str],
        passed_on: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let mut known = [CONSUMER_OPTIONS, PRODUCER_OPTIONS, SHARED_OPTIONS, own].concat();
        known.sort_unstable();
        let mut names = self.options().map(|(name, _)| name);
        let Some(unknown) = names.find(|name| !known.contains(name) && !passed_on(name)) else {
            return Ok(());
        };
        let advice = match nearest(unknown, known.iter().copied()) {
            Some(near) => format!("did you mean {near:?}?"),
            None => format!("the options are {}", known.join(", ")),
        };
        Err(Error::config(format!("unknown option {unknown:?} for {}://; {advice}", self.scheme())))
    }

    /// One URL may serve a producer and a consumer, so the other's options are no error.
    pub(crate) fn warn_of_ignored(&self, names: &[&str], meant_for: &str) {
        for (name, _) in self.options().filter(|(name, _)| names.contains(name)) {
            tracing::warn!("option {name:?} is for {meant_for} and has no effect here");
        }
    }
}

/// The one of `known` that `unknown` is most likely a misspelling of.
pub fn nearest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let unknown: String = unknown.chars().take(100).collect::<String>().to_lowercase();
    (known.into_iter())
        .map(|name| (strsim::normalized_damerau_levenshtein(&unknown, name), name))
        .filter(|(similarity, _)| *similarity >= 0.5)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// Errs on the side of hiding, and so covers misspelt names too.
pub(super) fn is_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    // These are URLs, and may have passwords of their own.
    name == "state"
        || name == "retry"
        || name.starts_with("dead")
        || ["pas", "pw", "secret", "token", "key", "jaas", "credential", "auth", "assertion"]
            .iter()
            .any(|sign| name.contains(sign))
}

pub(crate) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        Error::config(format!("{text:?} is not one of {}", names.join(", ")))
    })
}

impl OptionValue for String {
    fn parse(text: &str) -> Result<Self> {
        Ok(text.to_owned())
    }
}

impl OptionValue for bool {
    fn parse(text: &str) -> Result<Self> {
        choice(text, &[("true", true), ("false", false)])
    }
}

impl OptionValue for u32 {
    fn parse(text: &str) -> Result<Self> {
        (text.trim().parse()).map_err(|_| Error::config(format!("{text:?} is not a whole number")))
    }
}

/// Numbers with commas between them.
impl OptionValue for Vec<u32> {
    fn parse(text: &str) -> Result<Self> {
        text.split(',').map(<u32 as OptionValue>::parse).collect()
    }
}

/// A size in bytes, such as `4096` or `16MiB`.
impl OptionValue for usize {
    fn parse(text: &str) -> Result<Self> {
        (text.parse::<ByteSize>().ok())
            .and_then(|size| size.as_u64().try_into().ok())
            .filter(|&size| size > 0)
            .ok_or_else(|| Error::config(format!("{text:?} is not a size, such as 16MiB")))
    }
}

impl OptionValue for Duration {
    fn parse(text: &str) -> Result<Self> {
        (humantime::parse_duration(text).ok())
            .filter(|duration| *duration <= LONGEST_DURATION)
            .ok_or_else(|| {
                Error::config(format!("{text:?} is not a duration, such as 500ms or 10s"))
            })
    }
}

impl OptionValue for Vec<Duration> {
    fn parse(text: &str) -> Result<Self> {
        text.split(',').map(|part| <Duration as OptionValue>::parse(part.trim())).collect()
    }
}

impl OptionValue for Position {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
}

impl OptionValue for Until {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
}
