//! Reads the server's replies without trusting their shape, under RESP2 and RESP3 alike.
//!
//! The client library's typed replies would lose the order and the repeats of an entry's fields.

use std::collections::HashMap;

use redis::{ServerError, Value};
use sea_streamer_types::{Error, ErrorKind, Result, Sequence};

pub(crate) struct Reply(Result<Value>);

impl Default for Reply {
    fn default() -> Self {
        Self(Err(unexpected("a reply")))
    }
}

impl Reply {
    pub(crate) fn new(value: Value) -> Self {
        Self(match value {
            Value::ServerError(words) => Err(refusal(&words)),
            value => Ok(value),
        })
    }

    pub(crate) fn refused(error: Error) -> Self {
        Self(Err(error))
    }

    pub(crate) fn ok(self) -> Result<Self> {
        self.0.map(|value| Self(Ok(value)))
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        self.0.as_ref().err()
    }

    /// Whether the server refused with these words.
    pub(crate) fn says(&self, words: &str) -> bool {
        let cause = self.error().and_then(std::error::Error::source);
        cause.is_some_and(|cause| cause.to_string().contains(words))
    }

    pub(crate) fn is_nil(&self) -> bool {
        matches!(self.0, Ok(Value::Nil))
    }

    pub(crate) fn bytes(self) -> Result<Vec<u8>> {
        match self.0? {
            Value::BulkString(bytes) => Ok(bytes),
            Value::SimpleString(text) | Value::VerbatimString { text, .. } => Ok(text.into()),
            _ => Err(unexpected("a string")),
        }
    }

    pub(crate) fn text(self) -> Result<String> {
        self.bytes().map(lossy)
    }

    pub(crate) fn number(self) -> Result<u64> {
        match self.0? {
            Value::Int(number) => number.try_into().ok(),
            Value::BulkString(digits) => lossy(digits).parse().ok(),
            _ => None,
        }
        .ok_or_else(|| unexpected("a number"))
    }

    pub(crate) fn id(self) -> Result<Sequence> {
        self.text()?.parse().map_err(|_| unexpected("an entry ID"))
    }

    /// Nil is an empty list.
    pub(crate) fn list(self) -> Result<impl ExactSizeIterator<Item = Self>> {
        let values = match self.0? {
            Value::Array(values) | Value::Set(values) => values,
            Value::Map(pairs) => {
                pairs.into_iter().flat_map(|(name, value)| [name, value]).collect()
            }
            Value::Nil => Vec::new(),
            _ => return Err(unexpected("a list")),
        };
        Ok(values.into_iter().map(Self::new))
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
        let fields = self.pairs()?.map(|(name, value)| Ok((name.text()?, value)));
        fields.collect::<Result<_>>().map(Fields)
    }

    /// The entries for each key in the reply to `XREAD` or `XREADGROUP`.
    pub(crate) fn entries_by_key(self) -> Result<HashMap<String, Self>> {
        if matches!(self.0, Ok(Value::Map(_))) {
            return Ok(self.fields()?.0);
        }
        let pair =
            |stream: Self| stream.tuple().and_then(|[key, entries]| Ok((key.text()?, entries)));
        self.list()?.map(pair).collect()
    }
}

/// A reply of names and values.
pub(crate) struct Fields(HashMap<String, Reply>);

impl Fields {
    pub(crate) fn take(&mut self, name: &str) -> Reply {
        self.0.remove(name).unwrap_or_else(|| Reply::refused(unexpected(name)))
    }

    pub(crate) fn optional_number(&mut self, name: &str) -> Result<Option<u64>> {
        self.0.remove(name).filter(|value| !value.is_nil()).map(Reply::number).transpose()
    }
}

pub(crate) fn lossy(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|e| String::from_utf8_lossy(e.as_bytes()).into_owned())
}

fn unexpected(expected: &str) -> Error {
    Error::new(ErrorKind::Backend, format!("the server's reply lacks {expected}"))
}

pub(crate) fn refusal(words: &ServerError) -> Error {
    let details = words.details().unwrap_or_default();
    let (kind, message) = match words.code() {
        "NOAUTH" => {
            (ErrorKind::Unauthorized, "Redis needs a password, as in redis://:PASSWORD@host")
        }
        "WRONGPASS" => (ErrorKind::Unauthorized, "Redis refused the credentials"),
        "ERR" if details.contains("AUTH") => {
            (ErrorKind::Unauthorized, "Redis refused the credentials")
        }
        "NOPERM" => (ErrorKind::Unauthorized, "this Redis user is not allowed to"),
        "WRONGTYPE" => (ErrorKind::Backend, "the key is not a stream"),
        "LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "TRYAGAIN" | "CLUSTERDOWN"
        | "NOREPLICAS" | "UNBLOCKED" => (ErrorKind::Unavailable, "Redis cannot serve this now"),
        "ERR" if details.contains("max number of clients") => {
            (ErrorKind::Unavailable, "Redis is full")
        }
        _ => (ErrorKind::Backend, "Redis refused"),
    };
    // A server that does not know AUTH quotes its arguments back.
    let details = details.split(", with args").next().unwrap_or_default();
    Error::new(kind, message).with_source(format!("{} {details}", words.code()))
}
