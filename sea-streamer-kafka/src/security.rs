//! Credentials, and the likely cause of a connection or a request that fails.

use std::collections::BTreeMap;

use sea_streamer_types::{Error, ErrorKind, Result, Secret, StreamUrl};

use crate::config::wrong;

pub(crate) const NAMES: &[&str] =
    &["oauth_token", "oauth_token_env", "oauth_token_file", "password_env", "password_file"];

pub(crate) const NEEDS_TLS_FEATURE: &str =
    "TLS, SCRAM and OAuth are not compiled in; enable the cargo feature \"kafka-tls\"";

pub(crate) type Properties = BTreeMap<String, String>;

/// The property that an option gives the value of, perhaps through a file or a variable.
pub(crate) fn property_of(option: &str) -> &str {
    option.strip_suffix("_file").or(option.strip_suffix("_env")).unwrap_or(option)
}

/// Takes in the URL's user and password, and refuses credentials that would not be used.
pub(crate) fn log_in(url: &StreamUrl, properties: &mut BTreeMap<String, Secret>) -> Result<()> {
    if let Some(password) = url.secret("password")? {
        if url.secret("sasl.password")?.is_some() {
            return Err(wrong("the URL gives password in two ways; keep one"));
        }
        properties.insert("sasl.password".into(), password);
    }
    properties.extend(url.user().map(|user| ("sasl.username".into(), Secret::text(user))));
    Ok(())
}

/// For `kafka+ssl://`.
pub(crate) fn insist_on_tls(properties: &mut Properties) -> Result<()> {
    let logs_in = properties.keys().any(|name| name.starts_with("sasl."));
    let implied = if logs_in { "sasl_ssl" } else { "ssl" };
    let protocol = properties.entry("security.protocol".into()).or_insert(implied.into());
    match protocol.to_lowercase().ends_with("ssl") {
        true => Ok(()),
        false => Err(wrong("kafka+ssl:// is encrypted, and its security.protocol is not")),
    }
}

/// Refuses settings that librdkafka would pass over in silence, and so connect with less security
/// than was meant.
pub(crate) fn check(properties: &mut Properties, has_tokens: bool) -> Result<()> {
    if has_tokens {
        properties.entry("sasl.mechanism".into()).or_insert("OAUTHBEARER".into());
    }
    let protocol =
        properties.get("security.protocol").map(|p| p.to_lowercase()).unwrap_or_default();
    let has = |prefix| properties.keys().any(|name| name.starts_with(prefix));
    let mechanism = properties.get("sasl.mechanism");
    let is_oauth = mechanism.is_some_and(|mechanism| mechanism == "OAUTHBEARER");
    let needs_tls =
        is_oauth || protocol.ends_with("ssl") || mechanism.is_some_and(|m| m.starts_with("SCRAM"));
    let has_openssl = || {
        rdkafka::ClientConfig::new().set("security.protocol", "ssl").create_native_config().is_ok()
    };
    Err(if needs_tls && !has_openssl() {
        Error::new(ErrorKind::Unsupported, NEEDS_TLS_FEATURE)
    } else if (has("sasl.") || protocol.starts_with("sasl"))
        && !(protocol.starts_with("sasl") && mechanism.is_some())
    {
        wrong(
            "credentials need security.protocol=sasl_ssl (or sasl_plaintext) and sasl.mechanism=, \
             which is PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER",
        )
    } else if has("ssl.") && !protocol.ends_with("ssl") {
        wrong("ssl. options have no effect without security.protocol=ssl or sasl_ssl")
    } else if is_oauth != has_tokens && (has_tokens || !has("enable.sasl.oauthbearer")) {
        wrong(
            "sasl.mechanism=OAUTHBEARER goes with a token, from sasl.oauthbearer.token.endpoint.url=, \
             oauth_token_file=, oauth_token_env= or a callback",
        )
    } else {
        return Ok(());
    })
}

/// The kind and the likely cause of a first connection that failed, from librdkafka's words.
pub(crate) fn diagnose(words: &str, properties: &Properties) -> (ErrorKind, &'static str) {
    let protocol =
        properties.get("security.protocol").map(|p| p.to_lowercase()).unwrap_or_default();
    let says = |signs: &[&str]| signs.iter().any(|sign| words.contains(sign));
    if says(&["certificate verify failed"]) {
        let advice = "the broker's certificate is not trusted, or is for another host name; name its \
                      authority's file with ssl.ca.location=";
        (ErrorKind::Unauthorized, advice)
    } else if says(&[
        "alert bad certificate",
        "alert certificate",
        "alert unknown ca",
        "alert handshake failure",
    ]) {
        let advice = "the broker wants a client certificate that it trusts, in ssl.certificate.location= \
                      and ssl.key.location=";
        (ErrorKind::Unauthorized, advice)
    } else if says(&[
        "SASL authentication error",
        "Authentication failed",
        "mechanism handshake failed",
    ]) {
        (ErrorKind::Unauthorized, "Kafka refused the credentials")
    } else if says(&["Connection refused", "Failed to resolve", "unreachable"]) {
        (ErrorKind::Unavailable, "cannot connect")
    } else if protocol.ends_with("ssl") {
        let advice = "cannot connect; the port may have no TLS, want a client certificate or SASL, or not be Kafka's";
        (ErrorKind::Unavailable, advice)
    } else {
        let advice = "cannot connect; the port may not be Kafka's, or may expect TLS or SASL, which \
                      security.protocol= selects";
        (ErrorKind::Unavailable, advice)
    }
}
