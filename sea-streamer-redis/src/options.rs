use std::{path::PathBuf, time::Duration};

use sea_streamer_net::tls::TlsOptions;
use sea_streamer_types::{Error, ErrorKind, Result, Secret, StreamUrl};

use crate::{Plain, entry::RESERVED_FIELD};

pub(crate) const NAMES: &[&str] = &[
    "connect_timeout",
    "field",
    "idempotent",
    "password_env",
    "password_file",
    "plain",
    "proxy",
    "resp3",
    "response_timeout",
    "sentinel",
    "sentinel_password",
    "sentinel_password_env",
    "sentinel_password_file",
    "sentinel_user",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "tls_server_name",
    "tls_verify",
    "wait_fsync",
    "wait_replicas",
];

/// How to talk to Redis. Each option can also be given in the URL, and the URL wins.
#[derive(Clone, Debug)]
pub struct RedisOptions {
    pub(crate) connect_timeout: Duration,
    pub(crate) response_timeout: Duration,
    pub(crate) field: String,
    pub(crate) plain: Option<Plain>,
    pub(crate) idempotent: bool,
    pub(crate) proxy: bool,
    pub(crate) resp3: bool,
    pub(crate) wait_replicas: u32,
    pub(crate) wait_fsync: bool,
    pub(crate) credentials: Credentials,
    pub(crate) sentinel: Option<String>,
    pub(crate) sentinel_credentials: Credentials,
    pub(crate) tls: TlsOptions,
}

#[derive(Clone, Default)]
pub(crate) struct Credentials {
    pub(crate) user: Option<String>,
    pub(crate) password: Option<Secret>,
}

/// A user without a password is often a password that lacks its colon.
impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Default for RedisOptions {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(10),
            response_timeout: Duration::from_secs(15),
            field: "msg".into(),
            plain: None,
            idempotent: true,
            proxy: false,
            resp3: false,
            wait_replicas: 0,
            wait_fsync: false,
            credentials: Credentials::default(),
            sentinel: None,
            sentinel_credentials: Credentials::default(),
            tls: TlsOptions::default(),
        }
    }
}

impl RedisOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long connecting to a node may take. Default: 10 seconds.
    #[must_use]
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// How long a node may be silent, beyond the 2 seconds that a command may block, before its
    /// connection is replaced. Default: 15 seconds.
    #[must_use]
    pub fn response_timeout(mut self, timeout: Duration) -> Self {
        self.response_timeout = timeout;
        self
    }

    /// The entry field that holds the payload. Default: `msg`.
    #[must_use]
    pub fn field(mut self, name: impl Into<String>) -> Self {
        self.field = name.into();
        self
    }

    /// Writes entries with nothing of ours in them, for other programs. Default: a key, headers and a
    /// timestamp share one field.
    #[must_use]
    pub fn plain(mut self, fields: Plain) -> Self {
        self.plain = Some(fields);
        self
    }

    /// Whether a batch whose reply was lost is retried, without duplicates. If not, it fails with
    /// [`ErrorKind::OutcomeUnknown`], and writing is a plain pipeline of `XADD`. Default: `true`.
    #[must_use]
    pub fn idempotent(mut self, idempotent: bool) -> Self {
        self.idempotent = idempotent;
        self
    }

    /// Whether the host is a proxy in front of several shards, as in Redis Enterprise. Each command then
    /// keeps to one hash slot, as in a cluster. Default: `false`.
    #[must_use]
    pub fn proxy(mut self, proxy: bool) -> Self {
        self.proxy = proxy;
        self
    }

    /// Whether to speak RESP3. Default: `false`.
    #[must_use]
    pub fn resp3(mut self, resp3: bool) -> Self {
        self.resp3 = resp3;
        self
    }

    /// How many replicas must have a message before it gets a receipt or is delivered. Default: 0.
    #[must_use]
    pub fn wait_replicas(mut self, replicas: u32) -> Self {
        self.wait_replicas = replicas;
        self
    }

    /// Whether a message must also be synced to the append-only file, on the primary and on those
    /// replicas. It needs Redis 7.2. Default: `false`.
    #[must_use]
    pub fn wait_fsync(mut self, wait: bool) -> Self {
        self.wait_fsync = wait;
        self
    }

    /// The ACL user. Default: `default`.
    #[must_use]
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.credentials.user = Some(name.into());
        self
    }

    /// The password. One in a file or a variable is read again for each connection.
    #[must_use]
    pub fn password(mut self, password: Secret) -> Self {
        self.credentials.password = Some(password);
        self
    }

    /// Makes the URL's hosts sentinels, which watch the primary of this name.
    #[must_use]
    pub fn sentinel(mut self, primary: impl Into<String>) -> Self {
        self.sentinel = Some(primary.into());
        self
    }

    /// The user for the sentinels themselves.
    #[must_use]
    pub fn sentinel_user(mut self, name: impl Into<String>) -> Self {
        self.sentinel_credentials.user = Some(name.into());
        self
    }

    /// The password for the sentinels themselves.
    #[must_use]
    pub fn sentinel_password(mut self, password: Secret) -> Self {
        self.sentinel_credentials.password = Some(password);
        self
    }

    /// A PEM file of the roots to trust, in place of the system's.
    #[must_use]
    pub fn tls_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(file.into());
        self
    }

    /// A PEM file of our own certificate and its chain.
    #[must_use]
    pub fn tls_cert(mut self, file: impl Into<PathBuf>) -> Self {
        self.tls.certificate = Some(file.into());
        self
    }

    /// A PEM file of that certificate's key. Default: the certificate's file.
    #[must_use]
    pub fn tls_key(mut self, file: impl Into<PathBuf>) -> Self {
        self.tls.key = Some(file.into());
        self
    }

    /// The name that every node's certificate must have. Default: each node's own host.
    #[must_use]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }

    /// Whether the server's certificate and name are checked. Default: `true`.
    #[must_use]
    pub fn tls_verify(mut self, verify: bool) -> Self {
        self.tls.verify = verify;
        self
    }

    pub(crate) fn overridden_by(self, url: &StreamUrl, has_tls: bool) -> Result<Self> {
        let options = Self {
            connect_timeout: url.option("connect_timeout")?.unwrap_or(self.connect_timeout),
            response_timeout: url.option("response_timeout")?.unwrap_or(self.response_timeout),
            field: url.option("field")?.unwrap_or(self.field),
            plain: url.option("plain")?.or(self.plain),
            idempotent: url.option("idempotent")?.unwrap_or(self.idempotent),
            proxy: url.option("proxy")?.unwrap_or(self.proxy),
            resp3: url.option("resp3")?.unwrap_or(self.resp3),
            wait_replicas: url.option("wait_replicas")?.unwrap_or(self.wait_replicas),
            wait_fsync: url.option("wait_fsync")?.unwrap_or(self.wait_fsync),
            credentials: Credentials {
                user: url.user().map(str::to_owned).or(self.credentials.user),
                password: url.secret("password")?.or(self.credentials.password),
            },
            sentinel: url.option("sentinel")?.or(self.sentinel),
            sentinel_credentials: Credentials {
                user: url.option("sentinel_user")?.or(self.sentinel_credentials.user),
                password: url.secret("sentinel_password")?.or(self.sentinel_credentials.password),
            },
            tls: self.tls.overridden_by(url)?,
        };
        let has = |prefix| url.options().any(|(name, _)| name.starts_with(prefix));
        let problem = if options.field.is_empty() || options.field == RESERVED_FIELD {
            format!("field= needs a name, and {RESERVED_FIELD:?} is reserved")
        } else if !has_tls && options.tls != Self::default().tls {
            let scheme = url.scheme();
            let encrypted = if scheme.starts_with("valkey") { "valkeys" } else { "rediss" };
            format!("{scheme}:// is not encrypted, so it has no tls_ options; use {encrypted}://")
        } else if has("sentinel_") && options.sentinel.is_none() {
            "the sentinels' credentials need sentinel=NAME, which names their primary".to_owned()
        } else if options.response_timeout < Duration::from_millis(100) {
            "response_timeout= is 100ms at least".to_owned()
        } else {
            return Ok(options);
        };
        Err(Error::new(ErrorKind::Config, problem))
    }
}
