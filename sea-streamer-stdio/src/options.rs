use sea_streamer_types::{Error, ErrorKind, Result, StreamUrl, backend::OptionValue};

use crate::Format;

pub(crate) const NAMES: &[&str] = &["any_stream", "blank", "file", "format", "max_line"];

/// How lines are read and written. Each option is also a URL option, and the URL wins.
#[derive(Clone, Debug)]
pub struct StdioOptions {
    pub(crate) format: Format,
    pub(crate) keep_blank: bool,
    pub(crate) max_line: usize,
    pub(crate) any_stream: bool,
}

impl Default for StdioOptions {
    fn default() -> Self {
        Self { format: Format::Log, keep_blank: false, max_line: 16 << 20, any_stream: false }
    }
}

impl StdioOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// `format=`. Default: [`Format::Log`].
    #[must_use]
    pub fn format(mut self, format: Format) -> Self {
        self.format = format;
        self
    }

    /// `blank=keep`: an empty line is a message with an empty payload, and is not skipped.
    #[must_use]
    pub fn keep_blank(mut self, keep: bool) -> Self {
        self.keep_blank = keep;
        self
    }

    /// `max_line=`: the longest line that is read, in bytes. Default: 16 MiB.
    #[must_use]
    pub fn max_line(mut self, bytes: usize) -> Self {
        self.max_line = bytes;
        self
    }

    /// `any_stream=true`: consumers also get the lines of streams that they did not name.
    #[must_use]
    pub fn any_stream(mut self, any: bool) -> Self {
        self.any_stream = any;
        self
    }

    pub(crate) fn overridden_by(self, url: &StreamUrl) -> Result<Self> {
        Ok(Self {
            format: url.option("format")?.unwrap_or(self.format),
            keep_blank: url.option("blank")?.map_or(self.keep_blank, |KeepBlank(keep)| keep),
            max_line: url.option("max_line")?.unwrap_or(self.max_line),
            any_stream: url.option("any_stream")?.unwrap_or(self.any_stream),
        })
    }
}

struct KeepBlank(bool);

impl OptionValue for KeepBlank {
    fn parse(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "keep" => Ok(Self(true)),
            "skip" => Ok(Self(false)),
            _ => Err(Error::new(ErrorKind::Config, format!("{text:?} is not one of skip, keep"))),
        }
    }
}
