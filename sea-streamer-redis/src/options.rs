use std::time::Duration;

use sea_streamer_types::{Error, ErrorKind, Result, StreamUrl};

use crate::entry::RESERVED_FIELD;

pub(crate) const NAMES: &[&str] = &["connect_timeout", "field", "idempotent", "resp3"];

/// How to talk to Redis. Each option is also a URL option of the same name, and the URL wins.
#[derive(Clone, Debug)]
pub struct RedisOptions {
    pub(crate) connect_timeout: Duration,
    pub(crate) field: String,
    pub(crate) idempotent: bool,
    pub(crate) resp3: bool,
}

impl Default for RedisOptions {
    fn default() -> Self {
        let connect_timeout = Duration::from_secs(10);
        Self { connect_timeout, field: "msg".into(), idempotent: true, resp3: false }
    }
}

impl RedisOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long connecting may take. Default: 10 seconds.
    #[must_use]
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// The entry field that holds the payload. Default: `msg`.
    #[must_use]
    pub fn field(mut self, name: impl Into<String>) -> Self {
        self.field = name.into();
        self
    }

    /// Whether a batch whose reply was lost is retried, without duplicates. If not, it fails with
    /// [`ErrorKind::OutcomeUnknown`], and writing is a plain pipeline of `XADD`. Default: `true`.
    #[must_use]
    pub fn idempotent(mut self, idempotent: bool) -> Self {
        self.idempotent = idempotent;
        self
    }

    /// Whether to speak RESP3. Default: `false`.
    #[must_use]
    pub fn resp3(mut self, resp3: bool) -> Self {
        self.resp3 = resp3;
        self
    }

    pub(crate) fn overridden_by(self, url: &StreamUrl) -> Result<Self> {
        let field = url.option("field")?.unwrap_or(self.field);
        if field.is_empty() || field == RESERVED_FIELD {
            let message = format!("field= needs a name, and {RESERVED_FIELD:?} is reserved");
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(Self {
            connect_timeout: url.option("connect_timeout")?.unwrap_or(self.connect_timeout),
            field,
            idempotent: url.option("idempotent")?.unwrap_or(self.idempotent),
            resp3: url.option("resp3")?.unwrap_or(self.resp3),
        })
    }
}
