//! Outputs.

use std::{any::Any, sync::Arc};

use foldhash::HashMap;
use sea_streamer_types::{
    Bytes, FromKey, Record, Result, StreamName,
    codec::{Encoder, SCHEMA_HEADERS, encode, encode_key},
};

use super::Stream;
use crate::topology::{
    Value, Window,
    attempt::Subject,
    codec_call::call_codec,
    context::{Context, HELD_BYTES, Held},
    event::Event,
    graph::{Node, NodeId, Role},
};

type Encode<T> = Box<dyn Fn(&T, &StreamName) -> Result<Record> + Send + Sync>;

/// A URL that names one stream, and how to write its messages. See [`Stream::to_sink`].
#[must_use]
pub struct Sink<V> {
    url: String,
    encode: Encode<V>,
    encode_key: Option<Encode<[u8]>>,
    keeps_latest: bool,
}

impl<V: Value> Sink<V> {
    /// By default it writes every record, and keys as [they are here](sea_streamer_types::IntoKey).
    pub fn new(url: impl Into<String>, codec: impl Encoder<V> + 'static) -> Self {
        let encode: Encode<V> =
            Box::new(move |value, stream| call_codec(|| encode(&codec, value, stream)));
        Self { url: url.into(), encode, encode_key: None, keeps_latest: false }
    }

    /// Writes keys with `codec`, such as [`Long`](sea_streamer_types::codec::Long), and places records by the
    /// result. A record whose key is no `K` has failed.
    pub fn key_codec<K: FromKey>(self, codec: impl Encoder<K> + 'static) -> Self {
        let encode_key: Encode<[u8]> = Box::new(move |key, stream| {
            let key = K::from_key(key)?;
            call_codec(|| encode_key(&codec, &key, stream, Record::tombstone()))
        });
        Self { encode_key: Some(encode_key), ..self }
    }

    /// Writes only the last record for each key and window in a commit, as [`Stream::latest_to`] does.
    pub fn latest(self) -> Self {
        Self { keeps_latest: true, ..self }
    }
}

struct Writer<V> {
    node: NodeId,
    stream: StreamName,
    sink: Arc<Sink<V>>,
}

impl<V: Value> Writer<V> {
    fn write(&self, cx: &mut Context, event: Event<V>) -> Result<()> {
        let (Event { meta, value }, Sink { encode, encode_key, .. }) = (&event, &*self.sink);
        let encoded = value.as_ref().map(|value| encode(value, &self.stream)).transpose()?;
        // These were about the input, and would have a reader misread the output.
        let is_stale =
            |name: &str| name.starts_with("sea-streamer.window.") || SCHEMA_HEADERS.contains(&name);
        let inherited = meta.headers().iter().filter(|header| !is_stale(header.name()));
        let mut record = encoded.unwrap_or_else(Record::tombstone).with_headers(inherited.cloned());
        if let Some(window) = meta.window {
            record = record.with_header("sea-streamer.window.start", window.start.to_string());
            record = record.with_header("sea-streamer.window.end", window.end.to_string());
        }
        record = record.with_timestamp(meta.timestamp());
        cx.typed_output.iter_mut().for_each(|typed| typed.push(Box::new(event.clone())));
        match (event.meta.key, encode_key) {
            (Some(key), Some(encode_key)) => {
                let key = encode_key(&key, &self.stream)?;
                record = record
                    .with_key(key.key().unwrap_or_default())
                    .with_headers(key.headers().to_vec());
            }
            (Some(key), None) => record = record.with_key(key),
            (None, _) => {}
        }
        cx.summary.emitted += 1;
        cx.write(self.node, record);
        Ok(())
    }
}

/// The last record for each key and window, each with its number among all that are held.
struct Latest<V> {
    /// The records have given their keys to the map.
    settled: HashMap<(Bytes, Option<Window>), (u64, Event<V>)>,
    /// These may yet be taken back, so they replace none.
    recent: Vec<(u64, Event<V>)>,
}

impl<V: Value> Held for Latest<V> {
    fn forget_after(&mut self, number: u64) {
        self.recent.retain(|(held, _)| *held <= number);
    }
}

impl<V: Value> Latest<V> {
    /// Returns how many records have been replaced.
    fn settle(&mut self) -> usize {
        let replaces = |(number, mut event): (u64, Event<V>)| {
            let key = (event.meta.key.take().unwrap_or_default(), event.meta.window);
            usize::from(self.settled.insert(key, (number, event)).is_some())
        };
        self.recent.drain(..).map(replaces).sum()
    }

    fn hold(cx: &mut Context, node: NodeId, event: Event<V>) {
        let new = || Box::new(Self { settled: HashMap::default(), recent: Vec::new() }) as _;
        let held: &mut dyn Any = &mut **cx.held[node].get_or_insert_with(new);
        let Some(latest) = held.downcast_mut::<Self>() else { return };
        if latest.recent.last().is_some_and(|(number, _)| *number <= cx.held_settled) {
            cx.output_bytes = cx.output_bytes.saturating_sub(HELD_BYTES * latest.settle());
        }
        (cx.held_count, cx.output_bytes) = (cx.held_count + 1, cx.output_bytes + HELD_BYTES);
        latest.recent.push((cx.held_count, event));
    }

    fn release(cx: &mut Context, writer: &Writer<V>) -> Result<()> {
        let held = cx.held[writer.node].take().map(|held| held as Box<dyn Any>);
        let Some(Ok(mut latest)) = held.map(|held| held.downcast::<Self>()) else { return Ok(()) };
        latest.settle();
        let mut events: Vec<_> = latest.settled.into_iter().collect();
        events.sort_unstable_by_key(|(_, (number, _))| *number);
        for ((key, _), (_, mut event)) in events {
            event.meta.key = Some(key.clone());
            // The record that caused it can be taken back only by doing the others again.
            if cx.can_redo && cx.causes.is_none() {
                cx.checked(|cx| writer.write(cx, event))?;
            } else {
                let savepoint = cx.settle();
                cx.attempt(Subject::Held(&writer.stream, &key), savepoint, |cx| {
                    writer.write(cx, event)
                })?;
            }
        }
        Ok(())
    }
}

impl<V: Value> Stream<V> {
    /// Writes each record to the stream that `url` names, with its key, headers and event time.
    pub fn to(&self, url: impl Into<String>, codec: impl Encoder<V> + 'static) {
        self.to_sink(Sink::new(url, codec));
    }

    /// Like [`to`](Self::to), but of the records that commit together, it writes only the last for each
    /// key and window. That is much less work for the updates of an aggregation.
    pub fn latest_to(&self, url: impl Into<String>, codec: impl Encoder<V> + 'static) {
        self.to_sink(Sink::new(url, codec).latest());
    }

    /// Like [`to`](Self::to), with a sink's settings.
    pub fn to_sink(&self, sink: Sink<V>) {
        let (from, keeps_latest) = (self.port, sink.keeps_latest);
        let node = self.node(if keeps_latest { "latest output" } else { "output" });
        let port = self.topology.add(Node { role: Role::Sink(sink.url.clone()), ..node });
        let sink = Arc::new(sink);
        self.topology.wire(port, move |wiring| {
            let Some(stream) = wiring.destinations.get(&port.node).cloned() else { return };
            let writer = Arc::new(Writer { node: port.node, stream, sink: sink.clone() });
            let at_commit = writer.clone();
            wiring.connect(from, move |cx, event: Event<V>| {
                if !keeps_latest || event.meta.key.is_none() {
                    return writer.write(cx, event);
                }
                Latest::hold(cx, port.node, event);
                Ok(())
            });
            wiring
                .program
                .before_commit
                .push(Box::new(move |cx| Latest::<V>::release(cx, &at_commit)));
        });
    }
}
