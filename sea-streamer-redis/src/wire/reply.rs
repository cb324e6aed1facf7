//! Reads the server's replies without trusting their shape, under RESP2 and RESP3 alike.

use std::collections::HashMap;

use bytes::Bytes;
use sea_streamer_types::{Error, ErrorKind, Result, Sequence};

use super::{Scanner, Token, parse_id};

/// The bytes of one value, which is not an error.
#[derive(Clone)]
pub(crate) struct Reply(Result<Bytes>);

impl Default for Reply {
    fn default() -> Self {
        Self(Err(unexpected("a reply")))
    }
}

impl Reply {
    pub(crate) fn new(value: Bytes) -> Self {
        Self(match (Scanner { rest: &value }).token() {
            Ok(Token::Error(words)) => Err(refusal(&lossy(words))),
            _ => Ok(value),
        })
    }

    pub(crate) fn refused(error: Error) -> Self {
        Self(Err(error))
    }

    /// The `count` values that `values` consists of.
    pub(crate) fn each_of(mut values: Bytes, count: usize) -> impl ExactSizeIterator<Item = Self> {
        (0..count).map(move |place| {
            // The last value, which in a page of entries is the long one, needs no scanning.
            let length = match place + 1 == count {
                true => Ok(values.len()),
                false => (Scanner { rest: &values }).value().map(<[u8]>::len),
            };
            length.map_or_else(|_| Self::default(), |length| Self::new(values.split_to(length)))
        })
    }

    pub(crate) fn on_server(self, server: &str) -> Self {
        Self(self.0.map_err(|error| error.with_server(server)))
    }

    pub(crate) fn ok(self) -> Result<Self> {
        self.0.map(|value| Self(Ok(value)))
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        self.0.as_ref().err()
    }

    /// The server's own words, if it refused.
    pub(crate) fn words(&self) -> Option<String> {
        self.error().and_then(Error::detail).map(str::to_owned)
    }

    /// Whether the server refused with these words.
    pub(crate) fn says(&self, words: &str) -> bool {
        self.words().is_some_and(|said| said.contains(words))
    }

    pub(crate) fn is_nil(&self) -> bool {
        self.0.as_ref().is_ok_and(|value| (Scanner { rest: value }).token() == Ok(Token::Nil))
    }

    /// The value as it was sent.
    pub(crate) fn encoded(self) -> Result<Bytes> {
        self.0
    }

    pub(crate) fn bytes(self) -> Result<Bytes> {
        let value = self.0?;
        match (Scanner { rest: &value }).token() {
            Ok(Token::Text(text)) => Ok(value.slice_ref(text)),
            _ => Err(unexpected("a string")),
        }
    }

    pub(crate) fn text(self) -> Result<String> {
        self.bytes().map(|bytes| lossy(&bytes))
    }

    pub(crate) fn number(self) -> Result<u64> {
        self.ok()?
            .text()
            .ok()
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| unexpected("a number"))
    }

    pub(crate) fn id(self) -> Result<Sequence> {
        parse_id(&self.bytes()?).ok_or_else(|| unexpected("an entry ID"))
    }

    /// A list's values and their number. Nil is an empty list.
    pub(crate) fn contents(self) -> Result<(Bytes, usize)> {
        let value = self.0?;
        let mut scanner = Scanner { rest: &value };
        match scanner.token() {
            Ok(Token::List(count) | Token::Map(count)) => {
                Ok((value.slice_ref(scanner.rest), count))
            }
            Ok(Token::Nil) => Ok((Bytes::new(), 0)),
            _ => Err(unexpected("a list")),
        }
    }

    pub(crate) fn list(self) -> Result<impl ExactSizeIterator<Item = Self>> {
        self.contents().map(|(values, count)| Self::each_of(values, count))
    }

    /// The first `N` elements of a list.
    pub(crate) fn tuple<const N: usize>(self) -> Result<[Self; N]> {
        let mut list = self.list()?;
        Ok(std::array::from_fn(|_| list.next().unwrap_or_default()))
    }

    pub(crate) fn pairs(self) -> Result<impl Iterator<Item = (Self, Self)>> {
        let mut list = self.list()?;
        Ok(std::iter::from_fn(move || list.next().zip(list.next())))
    }

    pub(crate) fn fields(self) -> Result<Fields> {
        let fields = self.pairs()?.map(|(name, value)| Ok((name.bytes()?, value)));
        fields.collect::<Result<_>>().map(Fields)
    }

    /// The entries for each key in the reply to `XREAD` or `XREADGROUP`.
    pub(crate) fn entries_by_key(self) -> Result<HashMap<String, Self>> {
        if self.0.as_ref().is_ok_and(|value| value.starts_with(b"%")) {
            return self.pairs()?.map(|(key, entries)| Ok((key.text()?, entries))).collect();
        }
        let pair =
            |stream: Self| stream.tuple().and_then(|[key, entries]| Ok((key.text()?, entries)));
        self.list()?.map(pair).collect()
    }
}

/// A reply of a few names and values.
pub(crate) struct Fields(Vec<(Bytes, Reply)>);

impl Fields {
    fn remove(&mut self, name: &str) -> Option<Reply> {
        let place = self.0.iter().position(|(candidate, _)| candidate == name)?;
        Some(self.0.swap_remove(place).1)
    }

    pub(crate) fn take(&mut self, name: &str) -> Reply {
        self.remove(name).unwrap_or_else(|| Reply::refused(unexpected(name)))
    }

    pub(crate) fn optional_number(&mut self, name: &str) -> Result<Option<u64>> {
        self.remove(name).filter(|value| !value.is_nil()).map(Reply::number).transpose()
    }
}

pub(crate) fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub(crate) fn unexpected(expected: &str) -> Error {
    Error::new(ErrorKind::Backend, format!("the server's reply lacks {expected}"))
}

fn refusal(words: &str) -> Error {
    let words = words.strip_prefix("EXECABORT Transaction discarded because of: ").unwrap_or(words);
    let (code, details) = words.split_once(' ').unwrap_or((words, ""));
    let (kind, message) = match code {
        "NOAUTH" => {
            (ErrorKind::Unauthorized, "Redis needs a password, as in redis://:PASSWORD@host")
        }
        "WRONGPASS" => (ErrorKind::Unauthorized, "Redis refused the credentials"),
        "ERR" if details.contains("AUTH") => {
            (ErrorKind::Unauthorized, "Redis refused the credentials")
        }
        "NOPERM" => (ErrorKind::Unauthorized, "this Redis user is not allowed to"),
        "ERR"
            if details.contains("ACL failure")
                || details.contains("executing the script can't") =>
        {
            (ErrorKind::Unauthorized, "this Redis user is not allowed to")
        }
        "OOM" => (ErrorKind::Unavailable, "Redis is full; raise maxmemory, or trim streams"),
        "MISCONF" => {
            (ErrorKind::Unavailable, "Redis takes no writes while it cannot save to its disk")
        }
        "CROSSSLOT" => {
            (ErrorKind::Config, "this endpoint keeps each command to one slot, so set proxy=true")
        }
        "WRONGTYPE" => (ErrorKind::Backend, "the key is not a stream"),
        "LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "TRYAGAIN" | "CLUSTERDOWN" | "MOVED"
        | "ASK" | "REDIRECT" | "NOREPLICAS" | "UNBLOCKED" => {
            (ErrorKind::Unavailable, "Redis cannot serve this now")
        }
        "ERR" if PASSING.iter().any(|sign| details.contains(sign)) => {
            (ErrorKind::Unavailable, "Redis cannot serve this now")
        }
        _ => (ErrorKind::Backend, "Redis refused"),
    };
    // A server that does not know AUTH quotes its arguments back.
    Error::new(kind, message).with_source(words.split(", with args").next().unwrap_or_default())
}

/// Passing troubles that have no code of their own: a full server, a primary that has been demoted,
/// and a script that meets a cluster in motion.
const PASSING: &[&str] = &[
    "max number of clients",
    "with replica instances",
    "non local key",
    "cluster is down",
    "slot that is being migrated",
];
