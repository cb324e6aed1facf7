//! `config=`: from a properties file, for Java's clients or for librdkafka, to librdkafka's settings.

mod jaas;
mod stores;
#[cfg(test)]
mod tests;

use std::path::Path;

use sea_streamer_net::properties::{self, Setting};
use sea_streamer_types::{Error, Host, Result, StreamUrl, backend::nearest};

use crate::{
    config::{RESERVED, is_known, usual_name, wrong},
    security::Properties,
};

/// Java's names, and librdkafka's for the same.
const TRANSLATED: &[(&str, &str)] = &[
    ("fetch.max.wait.ms", "fetch.wait.max.ms"),
    ("max.request.size", "message.max.bytes"),
    ("metadata.max.age.ms", "topic.metadata.refresh.interval.ms"),
    ("receive.buffer.bytes", "socket.receive.buffer.bytes"),
    ("send.buffer.bytes", "socket.send.buffer.bytes"),
];

/// Beginnings of names that look as if they mattered to a broker connection's security, and do not.
const HARMLESS: &[&str] = &[
    "basic.auth.",
    "bearer.auth.",
    "sasl.kerberos.",
    "sasl.login.connect.",
    "sasl.login.read.",
    "sasl.login.refresh.",
    "sasl.login.retry.",
    "sasl.oauthbearer.scope.claim.name",
    "sasl.oauthbearer.sub.claim.name",
    "schema.registry.",
    "ssl.keymanager.algorithm",
    "ssl.secure.random.implementation",
    "ssl.truststore.password",
    "ssl.trustmanager.algorithm",
];

const VITAL: &[&str] = &["sasl.jaas.config", "sasl.mechanism", "security.protocol"];

/// URL options, and the settings that would undo them.
const SAME_AS: &[(&str, &[&str])] = &[
    ("delivery_timeout", &["delivery.timeout.ms", "message.timeout.ms"]),
    ("lease", &["session.timeout.ms", "heartbeat.interval.ms"]),
];

#[derive(Default)]
pub(crate) struct SettingsFile {
    pub(crate) hosts: Vec<Host>,
    pub(crate) properties: Properties,
    /// As they are to be shown.
    unused: Vec<String>,
}

/// The settings that the URL takes the place of. `own` are those that it has by name.
pub(crate) fn overridden_by<'a>(
    url: &StreamUrl,
    own: impl Iterator<Item = &'a String>,
) -> Vec<String> {
    let same = SAME_AS.iter().filter(|(option, _)| url.options().any(|(name, _)| name == *option));
    same.flat_map(|(_, names)| *names).map(|&name| name.to_owned()).chain(own.cloned()).collect()
}

fn refusal(name: &str, advice: &str) -> Error {
    wrong(format!(
        "config= has {name}, which cannot be honoured, and is not safe to ignore; {advice}"
    ))
}

/// It blocks.
pub(crate) fn read(path: &Path, overridden: &[String]) -> Result<SettingsFile> {
    let (mut file, settings) = (SettingsFile::default(), properties::read(path)?);
    let mut named = Properties::new();
    for (name, setting) in settings {
        match is_setting(&name, &setting)? {
            true => _ = named.insert(usual_name(&name), setting.value),
            false => file.unused.push(format!("line {}", setting.line)),
        }
    }
    let mut settings = named;
    let has_login = overridden.iter().any(|name| name == "sasl.password");
    settings.retain(|name, _| !(overridden.contains(name) || has_login && name == jaas::NAME));
    settings.retain(|name, _| {
        let is_harmless = HARMLESS.iter().any(|start| name.starts_with(start));
        file.unused.extend(is_harmless.then(|| name.clone()));
        !is_harmless
    });
    if let Some((name, _)) = settings.iter().find(|(_, value)| has_placeholder(value)) {
        let advice = "write the value itself, or give it in the URL, as with password_env=";
        return Err(refusal(&format!("a placeholder in {name}"), advice));
    }
    if let Some(list) =
        settings.remove("bootstrap.servers").or(settings.remove("metadata.broker.list"))
    {
        file.take_brokers(&list)?;
    }
    jaas::translate(&mut settings)?;
    stores::translate(&mut settings, overridden)?;
    for (name, value) in settings {
        file.take(name, value)?;
    }
    Ok(file)
}

/// A secret that has slipped onto a line of its own reads as a name, so a line that is no setting is only numbered.
fn is_setting(name: &str, Setting { value, line }: &Setting) -> Result<bool> {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let has_value = !value.trim_start_matches('=').is_empty();
    let is_setting = name.chars().all(is_legal)
        && name.len() < 80
        && (name.contains('.') && has_value || is_known(name) || is_vital(name));
    let mut words = [name, value].into_iter().flat_map(|text| text.split(|c| !is_legal(c)));
    let is_assignment =
        |word: &str| word.split_once('=').is_some_and(|(name, _)| name.contains('.'));
    let may_be_anything = ["jaas", "password", "secret"].iter().any(|word| name.contains(word));
    let problem = if !is_setting && words.any(is_vital) {
        "is about security, and is no setting; write NAME=VALUE on each line, with no JSON or `export`"
    } else if !may_be_anything && value.split_whitespace().skip(1).any(is_assignment) {
        "has two settings; give each a line"
    } else {
        return Ok(is_setting);
    };
    Err(wrong(format!("line {line} of config= {problem}")))
}

/// Such as `${file:/secrets:password}`, or what a provider's template has for the user to fill in.
fn has_placeholder(value: &str) -> bool {
    let between =
        |start, end| value.split_once(start).is_some_and(|(_, rest): (_, &str)| rest.contains(end));
    between("${", "}") || between("{{", "}}")
}

/// With any prefix, such as `producer.`, and in any case.
fn is_vital(name: &str) -> bool {
    let name = name.to_lowercase().replace(['_', '-'], ".");
    let is_near = |vital: &&str| strsim::damerau_levenshtein(vital, &name) <= 2;
    name.split('.').any(|word| ["sasl", "security", "ssl", "tls"].contains(&word))
        || VITAL.iter().any(is_near)
}

impl SettingsFile {
    fn take_brokers(&mut self, list: &str) -> Result<()> {
        for broker in list.split(',').map(str::trim).filter(|broker| !broker.is_empty()) {
            let (protocol, host) = broker.split_once("://").unwrap_or(("", broker));
            if host.contains('@') {
                return Err(refusal(
                    "a user in bootstrap.servers",
                    "use sasl.username and sasl.password",
                ));
            }
            let protocol = protocol.to_lowercase().replace("kafka+", "");
            if protocol.ends_with("ssl") || protocol.starts_with("sasl") {
                self.properties.insert("security.protocol".into(), protocol);
            }
            let url = format!("kafka://{host}").parse::<StreamUrl>();
            let url = url.map_err(|error| error.context("bootstrap.servers in config="))?;
            self.hosts.extend_from_slice(url.hosts());
        }
        Ok(())
    }

    fn take(&mut self, name: String, value: String) -> Result<()> {
        let translated = TRANSLATED.iter().find(|(java, _)| *java == name);
        let is_java_only =
            value.contains("org.apache.kafka.") || translated.is_some() && value == "-1";
        if let Some((_, remedy)) = RESERVED.iter().find(|(reserved, _)| *reserved == name) {
            // Going by an application's group.id would have any tool with its file take its messages.
            self.unused.push(format!("{name} (use {remedy})"));
        } else if let (Some((_, ours)), false) = (translated, is_java_only) {
            self.properties.insert((*ours).to_owned(), value);
        } else if name == crate::oauth::ENDPOINT
            || name.starts_with("sasl.oauthbearer.client.")
            || is_known(&name) && !is_java_only
        {
            self.properties.insert(name, value);
        } else if is_vital(&name) {
            let near = nearest(&name, VITAL.iter().copied());
            let advice = near.map_or(String::new(), |near| {
                format!("if it means {near}, call it that; or else ")
            });
            return Err(refusal(
                &name,
                &format!("{advice}remove it if the connection can do without"),
            ));
        } else {
            self.unused.push(name);
        }
        Ok(())
    }

    pub(crate) fn warn_of_unused(&self) {
        if !self.unused.is_empty() {
            tracing::warn!("these settings in config= are passed over: {}", self.unused.join(", "));
        }
    }
}
