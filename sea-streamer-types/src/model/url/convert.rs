//! To and from the `url` crate's type.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::{Host, StreamUrl, parse};
use crate::{Error, Result};

const NOT_PLAIN: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The same as parsing its text.
impl TryFrom<&Url> for StreamUrl {
    type Error = Error;

    fn try_from(url: &Url) -> Result<Self> {
        url.as_str().parse()
    }
}

/// The same as parsing its text.
impl TryFrom<Url> for StreamUrl {
    type Error = Error;

    fn try_from(url: Url) -> Result<Self> {
        Self::try_from(&url)
    }
}

/// The result has the secrets, and prints them. It fails for what a `Url` cannot hold, such as several hosts.
impl TryFrom<&StreamUrl> for Url {
    type Error = Error;

    fn try_from(ours: &StreamUrl) -> Result<Self> {
        let cannot = |what| Error::config(format!("a url::Url cannot hold {ours}: {what}"));
        let encoded = |text: &str| utf8_percent_encode(text, NOT_PLAIN).to_string();
        let mut text = format!("{}://", ours.scheme);
        if ours.user.is_some() || ours.password.is_some() {
            let [user, password] = [ours.user(), ours.password()].map(Option::unwrap_or_default);
            text += &format!("{}:{}@", encoded(user), encoded(password));
        }
        match ours.hosts() {
            [] => {}
            [host] if host.name.parse::<std::net::Ipv6Addr>().is_ok() => text += &host.to_string(),
            [host] => text += &Host { name: encoded(&host.name), port: host.port }.to_string(),
            _ => return Err(cannot("it has several hosts".to_owned())),
        }
        text.extend(ours.segments.iter().map(|part| format!("/{}", part.replace('#', "%23"))));
        for (index, (name, value)) in ours.options().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            text += &format!("{separator}{}={}", encoded(name), encoded(value));
        }
        let url = Self::parse(&text).map_err(|cause| cannot(cause.to_string()))?;
        // A `Url` tidies its path, and a stream that is called `..` must not become another one.
        match StreamUrl::try_from(&url).is_ok_and(|back| back.means_the_same_as(ours)) {
            true => Ok(url),
            false => Err(cannot("it would change its meaning".to_owned())),
        }
    }
}

/// As for a reference.
impl TryFrom<StreamUrl> for Url {
    type Error = Error;

    fn try_from(ours: StreamUrl) -> Result<Self> {
        Self::try_from(&ours)
    }
}

impl StreamUrl {
    fn means_the_same_as(&self, other: &Self) -> bool {
        let names = |url: &Self| -> Vec<Vec<String>> {
            url.segments.iter().map(|part| part.split(',').map(parse::decoded).collect()).collect()
        };
        let without_path = |url: &Self| Self { segments: Vec::new(), ..url.clone() };
        names(self) == names(other) && without_path(self) == without_path(other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_meaning_both_ways() {
        for text in [
            "stdio:///a,b%2Cc?format=json",
            "redis://us%40er:p%2F%23+%25@[::1]:7000/3/{shop}or#ders?group=a%26b+c d",
            "redis://:secret@localhost/orders",
            "redis+unix://%2Frun%2Fredis/orders",
            "sqlite:///tmp/my%20files/é.db/orders",
        ] {
            let ours: StreamUrl = text.parse().unwrap();
            let back = StreamUrl::try_from(Url::try_from(&ours).unwrap()).unwrap();
            assert_eq!(back.names_after(0), ours.names_after(0));
            assert_eq!((back.user(), back.password()), (ours.user(), ours.password()));
            assert_eq!(back.hosts(), ours.hosts());
            assert!(back.options().eq(ours.options()), "{back}");
        }
    }

    #[test]
    fn what_a_url_cannot_hold_is_refused_without_the_password() {
        for text in ["kafka://u:secret@a,b/orders", "redis://:secret@host/a/../b"] {
            let error = Url::try_from(text.parse::<StreamUrl>().unwrap()).unwrap_err().to_string();
            assert!(error.contains("cannot hold") && !error.contains("secret"), "{error}");
        }
    }
}
