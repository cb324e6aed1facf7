use std::{fmt, path::PathBuf, time::Duration};

use sea_streamer_net::tls::TlsOptions;
use sea_streamer_types::{Result, Secret, StreamUrl, backend::OptionValue};

use crate::wrong;

pub(crate) const NAMES: &[&str] = &[
    "client_id",
    "connect_timeout",
    "keep_alive",
    "key",
    "password_env",
    "password_file",
    "payload_only",
    "qos",
    "require_session",
    "response_timeout",
    "retain",
    "session_expiry",
    "shared",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "tls_server_name",
    "tls_verify",
    "version",
];

/// The version of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MqttVersion {
    /// `version=5`.
    V5,
    /// `version=3.1.1`, which carries a payload and nothing else.
    V3_1_1,
}

impl OptionValue for MqttVersion {
    fn parse(text: &str) -> Result<Self> {
        match text.trim() {
            "5" | "5.0" => Ok(Self::V5),
            "3.1.1" | "311" => Ok(Self::V3_1_1),
            _ => Err(wrong(format!("{text:?} is not one of 5, 3.1.1"))),
        }
    }
}

/// The part of its topic that becomes a received message's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TopicKey {
    /// `key=topic`: all of it.
    Topic,
    /// `key=2`: one level, counted from 1. A topic with fewer levels gives no key.
    Level(u32),
}

impl OptionValue for TopicKey {
    fn parse(text: &str) -> Result<Self> {
        match text.trim().parse() {
            Ok(level) => Ok(Self::Level(level)),
            _ if text.trim().eq_ignore_ascii_case("topic") => Ok(Self::Topic),
            _ => Err(wrong("it is topic, or the number of a level, such as 2 in site/+/temp")),
        }
    }
}

/// How to talk to a broker. Each option is also a URL option of the same name, and the URL wins.
#[derive(Clone, Debug)]
pub struct MqttOptions {
    pub(crate) version: MqttVersion,
    pub(crate) qos: u32,
    pub(crate) retain: bool,
    pub(crate) payload_only: bool,
    pub(crate) key: Option<TopicKey>,
    pub(crate) shared: bool,
    pub(crate) client_id: Option<String>,
    pub(crate) session_expiry: Option<Duration>,
    pub(crate) require_session: bool,
    pub(crate) keep_alive: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) response_timeout: Duration,
    pub(crate) credentials: Credentials,
    pub(crate) tls: TlsOptions,
}

#[derive(Clone, Default)]
pub(crate) struct Credentials {
    pub(crate) user: Option<String>,
    pub(crate) password: Option<Secret>,
}

/// Some brokers take a token as the user's name.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Default for MqttOptions {
    fn default() -> Self {
        Self {
            version: MqttVersion::V5,
            qos: 1,
            retain: false,
            payload_only: false,
            key: None,
            shared: false,
            client_id: None,
            session_expiry: None,
            require_session: false,
            keep_alive: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(10),
            response_timeout: Duration::from_secs(15),
            credentials: Credentials::default(),
            tls: TlsOptions::default(),
        }
    }
}

impl MqttOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Default: [`MqttVersion::V5`].
    #[must_use]
    pub fn version(self, version: MqttVersion) -> Self {
        Self { version, ..self }
    }

    /// The quality of service, 0, 1 or 2, to send and to subscribe with. Default: 1.
    #[must_use]
    pub fn qos(self, qos: u8) -> Self {
        Self { qos: qos.into(), ..self }
    }

    /// Whether the broker retains what is sent, and a new subscription starts with what it has retained.
    /// Default: `false`.
    #[must_use]
    pub fn retain(self, retain: bool) -> Self {
        Self { retain, ..self }
    }

    /// Whether to leave out the key, headers and timestamp of what is sent. Default: `false`.
    #[must_use]
    pub fn payload_only(self, payload_only: bool) -> Self {
        Self { payload_only, ..self }
    }

    /// Takes each received message's key from its topic.
    #[must_use]
    pub fn key(self, key: TopicKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Whether a balanced group is a shared subscription, which loses what a dead member held.
    /// Default: `false`, and such a group is refused.
    #[must_use]
    pub fn shared(self, shared: bool) -> Self {
        Self { shared, ..self }
    }

    /// For a broker that admits only certain client IDs. It serves one producer or consumer at a time.
    #[must_use]
    pub fn client_id(self, client_id: impl Into<String>) -> Self {
        Self { client_id: Some(client_id.into()), ..self }
    }

    /// How long the broker keeps the session of a consumer that is not connected. Default: for ever with
    /// a group, and otherwise 5 minutes.
    #[must_use]
    pub fn session_expiry(self, expiry: Duration) -> Self {
        Self { session_expiry: Some(expiry), ..self }
    }

    /// Whether a group that has no session when it starts reports `DataLoss`. Default: `false`, since a
    /// first start looks the same.
    #[must_use]
    pub fn require_session(self, require_session: bool) -> Self {
        Self { require_session, ..self }
    }

    /// How often an idle connection is tested. Default: 30 seconds.
    #[must_use]
    pub fn keep_alive(self, keep_alive: Duration) -> Self {
        Self { keep_alive, ..self }
    }

    /// How long connecting may take. Default: 10 seconds.
    #[must_use]
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How long the broker may take to answer before its connection is replaced. Default: 15 seconds.
    #[must_use]
    pub fn response_timeout(self, response_timeout: Duration) -> Self {
        Self { response_timeout, ..self }
    }

    /// The user's name.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.credentials.user = Some(user.into());
        self
    }

    /// The password. It is read for each new connection.
    #[must_use]
    pub fn password(mut self, password: Secret) -> Self {
        self.credentials.password = Some(password);
        self
    }

    /// A PEM file of the roots to trust. Default: the system's.
    #[must_use]
    pub fn tls_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(file.into());
        self
    }

    /// A PEM file with a client certificate.
    #[must_use]
    pub fn tls_cert(mut self, file: impl Into<PathBuf>) -> Self {
        self.tls.certificate = Some(file.into());
        self
    }

    /// A PEM file with that certificate's unencrypted key. Default: the certificate's own file.
    #[must_use]
    pub fn tls_key(mut self, file: impl Into<PathBuf>) -> Self {
        self.tls.key = Some(file.into());
        self
    }

    /// The name that the broker's certificate must have. Default: its host.
    #[must_use]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = Some(name.into());
        self
    }

    /// With `false`, anybody on the way can pose as the broker. Default: `true`.
    #[must_use]
    pub fn tls_verify(mut self, verify: bool) -> Self {
        self.tls.verify = verify;
        self
    }

    pub(crate) fn overridden_by(self, url: &StreamUrl) -> Result<Self> {
        let options = Self {
            version: url.option("version")?.unwrap_or(self.version),
            qos: url.option("qos")?.unwrap_or(self.qos),
            retain: url.option("retain")?.unwrap_or(self.retain),
            payload_only: url.option("payload_only")?.unwrap_or(self.payload_only),
            key: url.option("key")?.or(self.key),
            shared: url.option("shared")?.unwrap_or(self.shared),
            client_id: url.option("client_id")?.or(self.client_id),
            session_expiry: url.option("session_expiry")?.or(self.session_expiry),
            require_session: url.option("require_session")?.unwrap_or(self.require_session),
            keep_alive: url.option("keep_alive")?.unwrap_or(self.keep_alive),
            connect_timeout: url.option("connect_timeout")?.unwrap_or(self.connect_timeout),
            response_timeout: url.option("response_timeout")?.unwrap_or(self.response_timeout),
            credentials: Credentials {
                user: url.user().map(str::to_owned).or(self.credentials.user),
                password: url.secret("password")?.or(self.credentials.password),
            },
            tls: self.tls.overridden_by(url)?,
        };
        options.contradiction(url).map_or(Ok(options), |problem| Err(wrong(problem)))
    }

    fn contradiction(&self, url: &StreamUrl) -> Option<&'static str> {
        let is_old = self.version == MqttVersion::V3_1_1;
        let Credentials { user, password } = &self.credentials;
        [
            (self.qos > 2, "qos= is 0, 1 or 2"),
            (self.key == Some(TopicKey::Level(0)), "key= counts a topic's levels from 1"),
            (self.client_id.as_ref().is_some_and(String::is_empty), "client_id= is empty"),
            (!(1..=65_535).contains(&self.keep_alive.as_secs()), "keep_alive= is from 1s to 18h"),
            (
                self.connect_timeout.is_zero() || self.response_timeout.is_zero(),
                "connect_timeout= and response_timeout= must be above zero",
            ),
            (
                self.session_expiry.is_some_and(|expiry| expiry.as_secs() == 0),
                "session_expiry= is at least 1s",
            ),
            (
                is_old && self.session_expiry.is_some(),
                "in MQTT 3.1.1, only the broker says when a session expires; remove session_expiry=",
            ),
            (
                is_old && password.is_some() && user.is_none(),
                "in MQTT 3.1.1, a password needs a user, as in mqtt://user@host",
            ),
            (
                url.scheme() == "mqtt" && self.tls != TlsOptions::default(),
                "the tls_ options need mqtts://",
            ),
        ]
        .into_iter()
        .find_map(|(applies, problem)| applies.then_some(problem))
    }
}
