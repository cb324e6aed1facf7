mod convert;
mod options;
mod parse;
#[cfg(test)]
mod tests;

use std::{fmt, str::FromStr};

pub(crate) use options::{CONSUMER_OPTIONS, PRODUCER_OPTIONS, choice};
pub use options::{OptionValue, nearest};

use crate::{Error, Result};

/// `scheme://[user:password@]host[:port][,host[:port]…][/path][?option=value&…]`
///
/// The backend decides which part of the path names the server and which the streams. `Display`
/// and `Debug` hide secrets. It converts to and from a [`url::Url`] with `try_into`.
#[derive(Clone, PartialEq, Eq)]
pub struct StreamUrl {
    scheme: String,
    user: Option<String>,
    password: Option<String>,
    hosts: Vec<Host>,
    /// Still percent-encoded, so that `%2F` and `%2C` do not divide it.
    segments: Vec<String>,
    options: Vec<(String, String)>,
}

/// One host of a [`StreamUrl`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    name: String,
    port: Option<u16>,
}

impl Host {
    /// The name or address, without the brackets of IPv6.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The port, if the URL gives one.
    pub fn port(&self) -> Option<u16> {
        self.port
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.contains(':') {
            true => write!(f, "[{}]", self.name)?,
            false => f.write_str(&self.name)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl StreamUrl {
    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The user name, decoded.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The password, decoded. Do not print it.
    pub fn password(&self) -> Option<&str> {
        self.password.as_deref()
    }

    /// The hosts, in order.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The segments of the path, decoded.
    pub fn segments(&self) -> Vec<String> {
        self.segments.iter().map(|s| parse::decoded(s)).collect()
    }

    /// The options as names and values, decoded. Values may be secret.
    pub fn options(&self) -> impl Iterator<Item = (&str, &str)> {
        self.options.iter().map(|(n, v)| (n.as_str(), v.as_str()))
    }

    /// Sets an option, in place of any that has the name.
    #[must_use]
    pub fn with_option(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.options.retain(|(existing, _)| existing != name);
        self.options.push((name.to_owned(), value.to_string()));
        self
    }

    /// The scheme, the hosts and the first `segments` of the path.
    pub(crate) fn server(&self, segments: usize) -> String {
        format!("{}://{}", self.scheme, self.location(segments))
    }

    /// The comma-separated names that follow the first `segments` of the path.
    pub(crate) fn names_after(&self, segments: usize) -> Vec<String> {
        match self.segments.get(segments..) {
            None | Some([]) => Vec::new(),
            Some(rest) => {
                (rest.join("/").split(',')).map(|name| parse::decoded(name.trim())).collect()
            }
        }
    }

    fn location(&self, segments: usize) -> String {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        let path = self.segments.iter().take(segments);
        path.fold(hosts.join(","), |text, segment| text + "/" + segment)
    }
}

impl FromStr for StreamUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse::url(text)
    }
}

impl fmt::Display for StreamUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.scheme)?;
        match (&self.user, &self.password) {
            (None, None) => {}
            // A lone word before the `@` is often a password that lacks its colon.
            (Some(_), None) => f.write_str("***@")?,
            (user, Some(_)) => write!(f, "{}:***@", parse::encoded(user.as_deref().unwrap_or("")))?,
        }
        f.write_str(&self.location(usize::MAX))?;
        for (index, (name, value)) in self.options().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            let value = if options::is_secret(name) { "***" } else { value };
            write!(f, "{separator}{}={}", parse::encoded(name), parse::encoded(value))?;
        }
        Ok(())
    }
}

impl fmt::Debug for StreamUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StreamUrl({self})")
    }
}
