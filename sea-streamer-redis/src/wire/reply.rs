//! Reads the server's replies without trusting their shape, under RESP2 and RESP3 alike.

use std::collections::HashMap;

use bytes::Bytes;
use either::Either;
use redis::Value;
use sea_streamer_types::{Error, ErrorKind, Result, Sequence};

use super::{Refusal, Scanner, Token, parse_id};

/// One value, or the server's refusal.
#[derive(Clone)]
pub(crate) struct Reply(Result<Form>);

#[derive(Clone)]
enum Form {
    Parsed(Value),
    /// As it was sent, in reply to a [sieved](super::Pipeline::sieved) pipeline.
    Encoded(Bytes),
}

impl From<Value> for Reply {
    fn from(value: Value) -> Self {
        match value {
            Value::ServerError(error) => {
                let refusal = Refusal::new(error.code(), error.details().unwrap_or_default());
                Self::refused(refusal.into_error())
            }
            Value::Attribute { data, .. } => Self::from(*data),
            value => Self(Ok(Form::Parsed(value))),
        }
    }
}

impl Default for Reply {
    fn default() -> Self {
        Self(Err(unexpected("a reply")))
    }
}

impl Reply {
    pub(crate) fn new(value: Bytes) -> Self {
        Self(match (Scanner { rest: &value }).token() {
            Ok(Token::Error(words)) => Err(Refusal::parse(&lossy(words)).into_error()),
            _ => Ok(Form::Encoded(value)),
        })
    }

    pub(crate) fn refused(error: Error) -> Self {
        Self(Err(error))
    }

    /// The `count` values that `values` consists of.
    pub(crate) fn each_of(mut values: Bytes, count: usize) -> impl Iterator<Item = Self> {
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

    pub(crate) fn refusal(&self) -> Option<&Refusal> {
        self.error()?.cause_as()
    }

    /// Whether the server refused for this reason.
    pub(crate) fn is_refused(&self, is_the_reason: impl FnOnce(&Refusal) -> bool) -> bool {
        self.refusal().is_some_and(is_the_reason)
    }

    pub(crate) fn is_nil(&self) -> bool {
        match &self.0 {
            Ok(Form::Parsed(value)) => *value == Value::Nil,
            Ok(Form::Encoded(value)) => (Scanner { rest: value }).token() == Ok(Token::Nil),
            Err(_) => false,
        }
    }

    /// The value as it was sent, if its pipeline was sieved.
    pub(crate) fn encoded(self) -> Result<Bytes> {
        match self.0? {
            Form::Encoded(value) => Ok(value),
            Form::Parsed(_) => Err(unexpected("entries")),
        }
    }

    pub(crate) fn bytes(self) -> Result<Bytes> {
        match self.0? {
            Form::Parsed(Value::BulkString(bytes)) => Some(bytes.into()),
            Form::Parsed(value) => redis::from_redis_value::<String>(value).ok().map(Bytes::from),
            Form::Encoded(value) => match (Scanner { rest: &value }).token() {
                Ok(Token::Text(text)) => Some(value.slice_ref(text)),
                _ => None,
            },
        }
        .ok_or_else(|| unexpected("a string"))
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
        let id = match &self.0 {
            // Every message that is sent has one.
            Ok(Form::Parsed(Value::BulkString(text))) => parse_id(text),
            _ => parse_id(&self.bytes()?),
        };
        id.ok_or_else(|| unexpected("an entry ID"))
    }

    /// The values of a list as they were sent, and their number. Nil is an empty list.
    pub(crate) fn contents(self) -> Result<(Bytes, usize)> {
        let value = self.encoded()?;
        let mut scanner = Scanner { rest: &value };
        match scanner.token() {
            Ok(Token::List(count) | Token::Map(count)) => {
                Ok((value.slice_ref(scanner.rest), count))
            }
            Ok(Token::Nil) => Ok((Bytes::new(), 0)),
            _ => Err(unexpected("a list")),
        }
    }

    /// A map is a list of names and values in turn, as under RESP2.
    pub(crate) fn list(self) -> Result<impl Iterator<Item = Self>> {
        let values = match self.0 {
            Ok(Form::Parsed(Value::Array(values) | Value::Set(values))) => values,
            Ok(Form::Parsed(Value::Map(pairs))) => {
                pairs.into_iter().flat_map(<[Value; 2]>::from).collect()
            }
            Ok(Form::Parsed(Value::Nil)) => Vec::new(),
            Ok(Form::Parsed(_)) => return Err(unexpected("a list")),
            _ => {
                let (values, count) = self.contents()?;
                return Ok(Either::Left(Self::each_of(values, count)));
            }
        };
        Ok(Either::Right(values.into_iter().map(Self::from)))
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
        if matches!(&self.0, Ok(Form::Encoded(value)) if value.starts_with(b"%")) {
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
