//! Inputs.

use std::{any::Any, sync::Arc};

use sea_streamer_types::{
    Bytes, IntoKey, Message, Result, Timestamp,
    codec::{Decoder, decode, decode_key},
};

use super::{Stream, Table};
use crate::topology::{
    Data, Meta, Topology, Value,
    codec_call::call_codec,
    event::{Event, NO_TIME, bounded},
    graph::{Node, Role, SourceKind},
    program::{Decoded, Outlet},
};

type Extractor<V, T> = Option<Box<dyn Fn(&V) -> T + Send + Sync>>;
type Decode<V> = Box<dyn Fn(&Message) -> Result<Option<V>> + Send + Sync>;
type DecodeKey = Box<dyn Fn(&Message) -> Result<Option<Bytes>> + Send + Sync>;

/// A URL that names one stream, and how to read its messages.
#[must_use]
pub struct Source<V> {
    url: String,
    decode: Decode<V>,
    key: Extractor<V, Result<Bytes>>,
    decode_key: Option<DecodeKey>,
    time: Extractor<V, Timestamp>,
}

impl<V: Value> Source<V> {
    /// By default, keys and event times are the messages' own.
    pub fn new(url: impl Into<String>, codec: impl Decoder<V> + 'static) -> Self {
        let decode = Box::new(move |message: &Message| call_codec(|| decode(&codec, message)));
        Self { url: url.into(), decode, key: None, decode_key: None, time: None }
    }

    /// Takes the key from the value. A tombstone keeps its message's key.
    ///
    /// The key is owned, as in `|order| order.shop.clone()`.
    pub fn key_by<K: IntoKey>(self, key: impl Fn(&V) -> K + Send + Sync + 'static) -> Self {
        Self { key: Some(Box::new(move |value| key(value).into_key())), ..self }
    }

    /// Reads the messages' keys with `codec`, such as [`Long`](sea_streamer_types::codec::Long). A key's shard
    /// follows from its [bytes here](IntoKey), so the next operator that has state repartitions.
    pub fn key_codec<K: IntoKey>(self, codec: impl Decoder<K> + 'static) -> Self {
        let decode_key = move |message: &Message| {
            call_codec(|| decode_key(&codec, message))?.map(K::into_key).transpose()
        };
        Self { decode_key: Some(Box::new(decode_key)), ..self }
    }

    /// Takes the event time from the value. A tombstone gets its shard's event time.
    pub fn timestamp(self, time: impl Fn(&V) -> Timestamp + Send + Sync + 'static) -> Self {
        Self { time: Some(Box::new(time)), ..self }
    }

    fn read(&self, message: &Message, out: Arc<Outlet<V>>) -> Result<Decoded> {
        let (value, mut meta) = ((self.decode)(message)?, Meta::of(message));
        if let Some(decode_key) = &self.decode_key {
            meta.key = decode_key(message)?;
        }
        self.admit(Event { meta, value }, out)
    }

    #[inline]
    fn admit(&self, Event { mut meta, value }: Event<V>, out: Arc<Outlet<V>>) -> Result<Decoded> {
        if let (Some(key), Some(value)) = (&self.key, &value) {
            meta.key = Some(key(value)?);
        }
        let time = match &self.time {
            Some(time) => value.as_ref().map(time),
            None => Some(meta.timestamp()),
        };
        let time = time.map(bounded);
        let deliver = Box::new(move |cx: &mut _, seen| {
            let otherwise = if seen == NO_TIME { bounded(meta.timestamp()) } else { seen };
            out.emit(cx, Meta { time: time.unwrap_or(otherwise), seen, ..meta }, value)
        });
        Ok(Decoded { time, deliver })
    }
}

impl Topology {
    /// The records of a source. Each stream can be read once; use the result as often as needed.
    pub fn stream<V: Value>(&self, source: Source<V>) -> Stream<V> {
        self.source(source, SourceKind::Stream)
    }

    /// The last value for each key of a changelog, in the store `name`. A tombstone deletes its key.
    pub fn table<V: Data>(&self, name: &str, source: Source<V>) -> Table<V> {
        self.source(source, SourceKind::Table).to_table(name)
    }

    pub(super) fn source<V: Value>(&self, source: Source<V>, kind: SourceKind) -> Stream<V> {
        let port = self
            .add(Node { role: Role::Source(source.url.clone(), kind), ..Node::new("source", &[]) });
        let is_rekeyed = source.key.is_some() || source.decode_key.is_some();
        let source = Arc::new(source);
        self.wire(port, move |wiring| {
            let (source, out) = (source.clone(), Arc::new(wiring.outlet(false)));
            let (typed_source, typed_out) = (source.clone(), out.clone());
            let typed = move |event: &dyn Any| {
                Some(
                    typed_source
                        .admit(event.downcast_ref::<Event<V>>()?.clone(), typed_out.clone()),
                )
            };
            wiring
                .program
                .typed_inlets
                .insert(port.node, (Box::new(typed), std::any::type_name::<V>()));
            wiring
                .program
                .inlets
                .insert(port.node, Box::new(move |message| source.read(message, out.clone())));
        });
        Stream::at(self, port, is_rekeyed)
    }
}
