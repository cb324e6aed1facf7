//! Gets OAuth tokens, and gives each to all of a streamer's clients.
//!
//! librdkafka would ask each client's owner separately, and only while that client is being polled.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use sea_streamer_types::{BoxError, Error, ErrorKind, Result, Secret, backend::off_runtime};

use crate::security::Properties;

pub(crate) const ENDPOINT: &str = "sasl.oauthbearer.token.endpoint.url";

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// A token in a file says nothing of its end, so the file is read again when half of this has passed.
pub(crate) const ASSUMED_LIFETIME: Duration = Duration::from_secs(60);

/// A bearer token for SASL OAUTHBEARER.
#[derive(Clone)]
pub struct OAuthToken {
    pub(crate) value: String,
    pub(crate) expires: SystemTime,
    pub(crate) extensions: Vec<(String, String)>,
}

impl OAuthToken {
    /// A token that is good for `lifetime` from now. The next is asked for after half of that.
    pub fn new(token: impl Into<String>, lifetime: Duration) -> Self {
        let expires = SystemTime::now() + lifetime.min(24 * LONGEST_PAUSE);
        Self { value: token.into(), expires, extensions: Vec::new() }
    }

    /// Adds a SASL extension, such as the `logicalCluster` that some services want.
    #[must_use]
    pub fn with_extension(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.extensions.push((name.into(), value.into()));
        self
    }
}

impl fmt::Debug for OAuthToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OAuthToken").field("expires", &self.expires).finish_non_exhaustive()
    }
}

type Fetching = Pin<Box<dyn Future<Output = Result<OAuthToken, BoxError>> + Send>>;
pub(crate) type TokenSource = Arc<dyn Fn() -> Fetching + Send + Sync>;

pub(crate) fn source_of(secret: Secret) -> TokenSource {
    Arc::new(move || {
        let secret = secret.clone();
        Box::pin(
            async move { Ok(OAuthToken::new(secret.reveal().await?.trim(), ASSUMED_LIFETIME)) },
        )
    })
}

/// Takes the settings for an OAuth server out of `properties`, if they name one.
pub(crate) fn issuer_in(
    properties: &mut Properties,
    timeout: Duration,
) -> Result<Option<TokenSource>> {
    let Some(endpoint) = properties.remove(ENDPOINT) else { return Ok(None) };
    #[cfg(feature = "tls")]
    return crate::client_credentials::source(&endpoint, properties, timeout).map(Some);
    #[cfg(not(feature = "tls"))]
    {
        _ = (endpoint, timeout);
        Err(Error::new(ErrorKind::Unsupported, crate::security::NEEDS_TLS_FEATURE))
    }
}

pub(crate) struct Tokens(Mutex<(OAuthToken, Vec<Weak<dyn Native>>)>);

impl Tokens {
    /// Gets the first token, and renews it for as long as the result is kept.
    pub(crate) async fn start(source: TokenSource, timeout: Duration) -> Result<Arc<Self>> {
        let tokens = Arc::new(Self(Mutex::new((fetch(&source, timeout).await?, Vec::new()))));
        tokio::spawn(renew(Arc::downgrade(&tokens), tokens.time_to_renewal(), source, timeout));
        Ok(tokens)
    }

    pub(crate) fn supply(&self, client: &Arc<impl Native>) -> Result<()> {
        let (token, clients) = &mut *self.0.lock();
        clients.retain(|client| client.strong_count() > 0);
        clients.push(Arc::downgrade(client) as _);
        client.set_token(token)
    }

    /// Blocks, because it may be the last to let go of a client.
    fn replace(&self, token: OAuthToken) -> Result<Duration> {
        let clients: Vec<_> = {
            let mut state = self.0.lock();
            state.0 = token.clone();
            state.1.iter().filter_map(Weak::upgrade).collect()
        };
        clients.iter().try_for_each(|client| client.set_token(&token))?;
        Ok(self.time_to_renewal())
    }

    fn time_to_renewal(&self) -> Duration {
        let left = self.0.lock().0.expires.duration_since(SystemTime::now()).unwrap_or_default();
        (left / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

async fn fetch(source: &TokenSource, timeout: Duration) -> Result<OAuthToken> {
    let failed = |kind| Error::new(kind, "cannot get an OAuth token");
    match tokio::time::timeout(timeout, source()).await {
        Ok(token) => token.map_err(|cause| failed(ErrorKind::Unauthorized).with_source(cause)),
        Err(_) => {
            Err(failed(ErrorKind::Unavailable).with_source(format!("none came within {timeout:?}")))
        }
    }
}

async fn renew(tokens: Weak<Tokens>, mut pause: Duration, source: TokenSource, timeout: Duration) {
    let mut has_warned = false;
    loop {
        tokio::time::sleep(pause).await;
        let Some(tokens) = tokens.upgrade() else { return };
        let renewed = match fetch(&source, timeout).await {
            Ok(token) => off_runtime(move || tokens.replace(token)).await,
            Err(error) => Err(error),
        };
        if let (Err(error), false) = (&renewed, has_warned) {
            tracing::warn!("the OAuth token was not renewed, which will be retried: {error:#}");
        }
        has_warned = renewed.is_err();
        pause = renewed.unwrap_or(PAUSE_AFTER_FAILURE);
    }
}

/// Any kind of client.
pub(crate) trait Native: Send + Sync + 'static {
    fn set_token(&self, token: &OAuthToken) -> Result<()>;
}
