//! Outputs.

use std::{any::Any, collections::HashMap, sync::Arc};

use sea_streamer_types::{
    Bytes, Record, Result, StreamName,
    codec::{Encoder, encode},
};

use super::Stream;
use crate::topology::{
    Value, Window,
    attempt::Subject,
    context::{Context, Held},
    event::Event,
    graph::{Node, NodeId, Role},
    program::complete,
};

/// What holding a record counts for, whatever its size.
const HELD_BYTES: usize = 384;

struct Writer<C> {
    node: NodeId,
    stream: StreamName,
    codec: Arc<C>,
}

impl<C> Writer<C> {
    fn write<V>(&self, cx: &mut Context, Event { meta, value }: Event<V>) -> Result<()>
    where
        C: Encoder<V>,
    {
        let encoded =
            value.map(|value| complete(encode(&*self.codec, &value, &self.stream))).transpose()?;
        let inherited = meta
            .headers()
            .iter()
            .filter(|header| !header.name().starts_with("sea-streamer.window."));
        let mut record = encoded.unwrap_or_else(Record::tombstone).with_headers(inherited.cloned());
        if let Some(window) = meta.window {
            record = record.with_header("sea-streamer.window.start", window.start.to_string());
            record = record.with_header("sea-streamer.window.end", window.end.to_string());
        }
        record = record.with_timestamp(meta.timestamp());
        cx.summary.emitted += 1;
        cx.write(self.node, meta.key.into_iter().fold(record, Record::with_key));
        Ok(())
    }
}

/// The last record for each key and window, each with its number among all that are held.
struct Latest<V> {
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
        let replaces = |(number, event): (u64, Event<V>)| {
            let key = (event.meta.key.clone().unwrap_or_default(), event.meta.window);
            usize::from(self.settled.insert(key, (number, event)).is_some())
        };
        self.recent.drain(..).map(replaces).sum()
    }

    fn hold(cx: &mut Context, node: NodeId, event: Event<V>) {
        let new = || Box::new(Self { settled: HashMap::new(), recent: Vec::new() }) as _;
        let held: &mut dyn Any = &mut **cx.held[node].get_or_insert_with(new);
        let Some(latest) = held.downcast_mut::<Self>() else { return };
        if latest.recent.last().is_some_and(|(number, _)| *number <= cx.held_settled) {
            cx.output_bytes = cx.output_bytes.saturating_sub(HELD_BYTES * latest.settle());
        }
        (cx.held_count, cx.output_bytes) = (cx.held_count + 1, cx.output_bytes + HELD_BYTES);
        latest.recent.push((cx.held_count, event));
    }

    fn release<C: Encoder<V>>(cx: &mut Context, writer: &Writer<C>) -> Result<()> {
        let held = cx.held[writer.node].take().map(|held| held as Box<dyn Any>);
        let Some(Ok(mut latest)) = held.map(|held| held.downcast::<Self>()) else { return Ok(()) };
        latest.settle();
        let mut events: Vec<_> = latest.settled.into_iter().collect();
        events.sort_unstable_by_key(|(_, (number, _))| *number);
        for ((key, _), (_, event)) in events {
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
        self.sink("output", url.into(), codec, false);
    }

    /// Like [`to`](Self::to), but of the records that commit together, it writes only the last for each
    /// key and window. That is much less work for the updates of an aggregation.
    pub fn latest_to(&self, url: impl Into<String>, codec: impl Encoder<V> + 'static) {
        self.sink("latest output", url.into(), codec, true);
    }

    fn sink(&self, label: &str, url: String, codec: impl Encoder<V> + 'static, keeps_latest: bool) {
        let (from, codec) = (self.port, Arc::new(codec));
        let port = self.topology.add(Node { role: Role::Sink(url), ..self.node(label) });
        self.topology.wire(port, move |wiring| {
            let Some(stream) = wiring.destinations.get(&port.node).cloned() else { return };
            let writer = Arc::new(Writer { node: port.node, stream, codec: codec.clone() });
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
