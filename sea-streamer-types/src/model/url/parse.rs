//! The URL grammar. A general URL parser will not do: it knows of one host only.
//!
//! No error here quotes the input, because a malformed URL may have its password anywhere.

use std::{fmt::Display, net::Ipv6Addr};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{Host, StreamUrl};
use crate::{Error, Result};

const MAX_URL_BYTES: usize = 1 << 20;
const ENCODING_ADVICE: &str = "in a password, write @ as %40, / as %2F, ? as %3F and % as %25";
const RESERVED: &AsciiSet = &CONTROLS.add(b'%').add(b'&').add(b'=').add(b'@').add(b' ').add(b'?');

pub(super) fn url(text: &str) -> Result<StreamUrl> {
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.len() > MAX_URL_BYTES {
        return Err(malformed("it is longer than 1 MiB"));
    }
    if text.chars().any(char::is_control) {
        return Err(malformed("it contains a control character"));
    }
    if percent_decode_str(text).decode_utf8().is_err() {
        return Err(malformed("its percent-escapes are not UTF-8; write % itself as %25"));
    }
    let (scheme, rest) = (text.split_once("://"))
        .filter(|(scheme, _)| is_scheme(scheme))
        .ok_or_else(|| malformed("it must start with a scheme, as in redis://localhost/orders"))?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let rest = without_repeats(scheme, rest)?;
    let (authority, path) = rest.split_once('/').unwrap_or((&rest, ""));

    // `redis://user:12/34@host` would otherwise connect to, and print, half of a password.
    let mut option_names = query.split('&').filter_map(|option| option.split('=').next());
    if authority.contains(':') && path.contains('@') || option_names.any(|n| n.contains('@')) {
        return Err(malformed(format!(
            "it has an @ after the host; in a stream name, write @ as %40; {ENCODING_ADVICE}"
        )));
    }

    let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let present = |part: &str| (!part.is_empty()).then(|| decoded(part));
    Ok(StreamUrl {
        scheme: scheme.to_ascii_lowercase(),
        user: present(user),
        password: present(password),
        hosts: match hosts {
            "" => Vec::new(),
            hosts => hosts.split(',').map(host).collect::<Result<_>>()?,
        },
        segments: match path.trim_end_matches('/') {
            "" => Vec::new(),
            path => path.split('/').map(str::to_owned).collect(),
        },
        options: options(query)?,
    })
}

/// Some providers list whole URLs, as in `kafka+ssl://a:9096,kafka+ssl://b:9096`.
fn without_repeats(scheme: &str, mut rest: &str) -> Result<String> {
    let mut hosts = String::new();
    while let Some((before, after)) = rest.split_once("://")
        && !before.contains('/')
        && let Some((host, next)) = before.rsplit_once(',')
    {
        if !next.trim().eq_ignore_ascii_case(scheme)
            || after.split('/').take(1).any(|it| it.contains('@'))
        {
            return Err(malformed(
                "in a list of URLs, all need one scheme, and only the first a user",
            ));
        }
        (hosts, rest) = (hosts + host + ",", after);
    }
    Ok(hosts + rest)
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

fn host(text: &str) -> Result<Host> {
    let text = text.trim();
    let (name, port) = match text.strip_prefix('[') {
        Some(bracketed) => (bracketed.split_once(']'))
            .filter(|(address, _)| address.parse::<Ipv6Addr>().is_ok())
            .ok_or_else(|| malformed("brackets must hold an IPv6 address"))?,
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    let port = match port.strip_prefix(':').map(str::parse) {
        None if port.is_empty() => None,
        Some(Ok(port @ 1..)) => Some(port),
        _ => {
            return Err(malformed(format!(
                "a port is a number from 1 to 65535, and an IPv6 address needs brackets; \
                 {ENCODING_ADVICE}"
            )));
        }
    };
    let name = decoded(name);
    if name.is_empty() || name.chars().any(char::is_control) {
        return Err(malformed("a host name is empty or unprintable"));
    }
    Ok(Host { name, port })
}

fn options(query: &str) -> Result<Vec<(String, String)>> {
    let mut options: Vec<(String, String)> = Vec::new();
    for option in query.split('&').filter(|option| !option.is_empty()) {
        let (name, value) = option.split_once('=').ok_or_else(|| {
            malformed("an option has no value; write name=value, and & inside a value as %26")
        })?;
        // `group=g?from=latest` would otherwise name a group `g?from=latest`.
        if value.split_once('?').is_some_and(|(_, after)| after.contains('=')) {
            return Err(malformed("options are joined with &; write ? inside a value as %3F"));
        }
        let (name, value) = (decoded(name.trim()), decoded(value));
        match options.iter().find(|(earlier, _)| *earlier == name) {
            Some((_, earlier)) if *earlier == value => {}
            Some(_) => return Err(malformed(format!("option {name:?} has two values"))),
            None => options.push((name, value)),
        }
    }
    Ok(options)
}

fn malformed(problem: impl Display) -> Error {
    Error::config(format!("malformed URL: {problem}"))
}

pub(super) fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

pub(super) fn encoded(text: &str) -> impl Display {
    utf8_percent_encode(text, RESERVED)
}
