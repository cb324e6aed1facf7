//! OAuth's grant for client credentials. librdkafka's own would need libcurl.

use std::{sync::Arc, time::Duration};

use sea_streamer_net::{
    http::{self, Client},
    tls::TlsOptions,
};
use sea_streamer_types::{Error, ErrorKind, Result, Secret, backend::off_runtime};
use serde_json::Value;
use url::{Url, form_urlencoded};

use crate::{
    config::wrong,
    oauth::{self, ASSUMED_LIFETIME, ENDPOINT, OAuthToken, TokenSource},
    security::Properties,
};

/// The errors that the standard names. Any other words of the server could repeat the secret.
const REASONS: &[&str] = &[
    "invalid_client",
    "invalid_grant",
    "invalid_request",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_grant_type",
];

struct Grant {
    endpoint: Url,
    tls: Option<TlsOptions>,
    timeout: Duration,
    authorization: String,
    form: String,
    extensions: Vec<(String, String)>,
}

/// Takes what it uses out of `properties`.
pub(crate) fn source(
    endpoint: &str,
    properties: &mut Properties,
    timeout: Duration,
) -> Result<TokenSource> {
    let ca = properties.remove("https.ca.location").map(Into::into);
    let mut take = |name: &str| properties.remove(&format!("sasl.oauthbearer.{name}"));
    let mut either = |name: &str| take(&format!("client.credentials.{name}")).or(take(name));
    let (id, secret, scope) = (either("client.id"), either("client.secret"), either("scope"));
    let (extensions, _) = (take("extensions").unwrap_or_default(), take("method"));
    if take("grant.type").is_some_and(|grant| grant != "client_credentials") {
        return Err(wrong("only the grant client_credentials is built in; use a callback"));
    }
    let endpoint = Url::parse(endpoint).ok();
    if let Some(Ok(file)) =
        endpoint.as_ref().filter(|it| it.scheme() == "file").map(Url::to_file_path)
    {
        return Ok(oauth::source_of(Secret::file(file)));
    }
    let endpoint = (endpoint.filter(|url| matches!(url.scheme(), "http" | "https")))
        .ok_or_else(|| wrong(format!("{ENDPOINT} must be an https:// URL")))?;
    let (id, secret) = id.zip(secret).ok_or_else(|| {
        wrong(format!(
            "{ENDPOINT} needs sasl.oauthbearer.client.id and sasl.oauthbearer.client.secret"
        ))
    })?;
    let extension = |pair: &str| {
        let (name, value) = (pair.split_once('='))
            .ok_or_else(|| wrong("sasl.oauthbearer.extensions is a list like a=1,b=2"))?;
        Ok((name.trim().to_owned(), value.trim().to_owned()))
    };
    let extensions = extensions.split_terminator(',').map(extension).collect::<Result<_>>()?;
    let form = form_urlencoded::Serializer::new(String::new())
        .append_pair("grant_type", "client_credentials")
        .extend_pairs(scope.map(|scope| ("scope", scope)))
        .finish();
    let tls = (endpoint.scheme() == "https").then(|| TlsOptions { ca, ..TlsOptions::default() });
    // Java's client and librdkafka do not percent-encode these either, and servers go by them.
    let authorization = http::basic(&id, &secret);
    let grant = Arc::new(Grant { endpoint, tls, timeout, authorization, form, extensions });
    Ok(Arc::new(move || {
        let grant = grant.clone();
        Box::pin(async move { Ok(off_runtime(move || grant.token()).await?) })
    }))
}

impl Grant {
    fn token(&self) -> Result<OAuthToken> {
        let server = self.endpoint.origin().ascii_serialization();
        let form = ("application/x-www-form-urlencoded", &*self.form);
        let (status, reply) = Client::new(self.tls.as_ref(), self.timeout)
            .and_then(|it| {
                it.request(self.endpoint.as_str(), Some(&self.authorization), Some(form))
            })
            .map_err(|error| {
                // Here the roots have another option than elsewhere.
                let words = error.to_string().replace("tls_ca=", "https.ca.location=");
                Error::new(error.kind(), words).with_server(&server)
            })?;
        let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
        let (200, Some(token)) = (status, reply["access_token"].as_str()) else {
            let reason = REASONS.iter().find(|reason| reply["error"] == **reason);
            let reason = reason.unwrap_or(&"no token");
            let message = format!("the OAuth server answered with status {status}, and {reason}");
            return Err(Error::new(ErrorKind::Unauthorized, message).with_server(server));
        };
        // Some servers give the number as text.
        let seconds =
            reply["expires_in"].as_u64().or_else(|| reply["expires_in"].as_str()?.parse().ok());
        let token = OAuthToken::new(token, seconds.map_or(ASSUMED_LIFETIME, Duration::from_secs));
        Ok(OAuthToken { extensions: self.extensions.clone(), ..token })
    }
}
