//! Java's `sasl.jaas.config`: a module's class, a flag, options like `name="value"`, and a semicolon.

use sea_streamer_types::Result;

use super::refusal;
use crate::{config::wrong, oauth::ENDPOINT, security::Properties};

pub(super) const NAME: &str = "sasl.jaas.config";
const HANDLER: &str = "sasl.login.callback.handler.class";

/// A module's options, and librdkafka's settings for them. Those that begin with `oauth.` are Strimzi's.
const OPTIONS: &[(&str, &str)] = &[
    ("clientId", "sasl.oauthbearer.client.id"),
    ("clientSecret", "sasl.oauthbearer.client.secret"),
    ("oauth.client.id", "sasl.oauthbearer.client.id"),
    ("oauth.client.secret", "sasl.oauthbearer.client.secret"),
    ("oauth.scope", "sasl.oauthbearer.scope"),
    ("oauth.token.endpoint.uri", ENDPOINT),
    ("password", "sasl.password"),
    ("scope", "sasl.oauthbearer.scope"),
    ("username", "sasl.username"),
];

pub(super) fn translate(settings: &mut Properties) -> Result<()> {
    let is_built_in = |class: &String| {
        class.ends_with("OAuthBearerLoginCallbackHandler")
            || class.ends_with("JaasClientOauthLoginCallbackHandler")
    };
    let advice = "only PLAIN, SCRAM and OAuth are built in. For other tokens, use oauth_token_file= or a callback";
    if settings.remove(HANDLER).is_some_and(|class| !is_built_in(&class)) {
        return Err(refusal(HANDLER, advice));
    }
    let Some(line) = settings.remove(NAME) else { return Ok(()) };
    // No error quotes the line, which has a secret.
    let (module, options) = parse(&line).ok_or_else(|| {
        wrong(format!(
            "{NAME} in config= must be like `MODULE required username=\"NAME\" password=\"SECRET\";`, \
             on one line or with a backslash at the end of each but the last"
        ))
    })?;
    let known = ["PlainLoginModule", "ScramLoginModule", "OAuthBearerLoginModule"];
    if !known.iter().any(|name| module.ends_with(name)) {
        return Err(refusal(&format!("another login module in {NAME}"), advice));
    }
    let mut extensions = Vec::new();
    for (name, value) in options {
        if let Some((_, ours)) = OPTIONS.iter().find(|(option, _)| *option == name) {
            settings.insert((*ours).to_owned(), value);
        } else if let Some(extension) = name.strip_prefix("extension_") {
            extensions.push(format!("{extension}={value}"));
        } else if name != "serviceName" {
            let known = Vec::from_iter(OPTIONS.iter().map(|(option, _)| *option)).join(", ");
            return Err(refusal(
                &format!("an unknown option in {NAME}"),
                &format!("the options are {known}"),
            ));
        }
    }
    if !extensions.is_empty() {
        settings.insert("sasl.oauthbearer.extensions".into(), extensions.join(","));
    }
    Ok(())
}

pub(super) fn parse(line: &str) -> Option<(&str, Vec<(&str, String)>)> {
    let (module, rest) = line.trim().split_once(char::is_whitespace)?;
    let flags = ["required", "requisite", "sufficient", "optional"];
    let rest = rest.trim_start();
    let flag = flags
        .iter()
        .find(|flag| rest.get(..flag.len()).is_some_and(|it| it.eq_ignore_ascii_case(flag)))?;
    let (mut rest, mut options) = (rest[flag.len()..].trim_start(), Vec::new());
    while rest != ";" && (!rest.is_empty() || options.is_empty()) {
        let (name, after) = rest.split_once('=')?;
        let (value, after) = value(after.trim_start())?;
        options.push((name.trim(), value));
        rest = after.trim_start();
    }
    Some((module, options))
}

/// Also returns what follows.
fn value(text: &str) -> Option<(String, &str)> {
    let Some(quote) = text.chars().next().filter(|c| "\"'".contains(*c)) else {
        let end = text.find(|c: char| c.is_whitespace() || c == ';').unwrap_or(text.len());
        return (end > 0).then(|| (text[..end].to_owned(), &text[end..]));
    };
    let (mut chars, mut value) = (text[1..].chars(), String::new());
    loop {
        value.push(match chars.next()? {
            c if c == quote => return Some((value, chars.as_str())),
            '\\' => match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                c => c,
            },
            c => c,
        });
    }
}
