//! Outputs.

use std::{collections::HashMap, sync::Arc};

use sea_streamer_types::{
    Bytes, Record, Result, StreamName,
    codec::{Encoder, encode},
};

use super::Stream;
use crate::topology::{
    Value, Window,
    context::Context,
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

/// The last record for each key and window, and the place of that record among all.
type Latest<V> = HashMap<(Bytes, Option<Window>), (u64, Event<V>)>;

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
                let Some(key) = event.meta.key.clone().filter(|_| keeps_latest) else {
                    return writer.write(cx, event);
                };
                let held =
                    cx.held[port.node].get_or_insert_with(|| Box::new((0_u64, Latest::<V>::new())));
                if let Some((count, latest)) = held.downcast_mut::<(u64, Latest<V>)>() {
                    *count += 1;
                    if latest.insert((key, event.meta.window), (*count, event)).is_none() {
                        cx.output_bytes += HELD_BYTES;
                    }
                }
                Ok(())
            });
            wiring.program.before_commit.push(Box::new(move |cx| {
                let held = cx.held[port.node]
                    .take()
                    .and_then(|held| held.downcast::<(u64, Latest<V>)>().ok());
                let mut latest: Vec<_> =
                    held.into_iter().flat_map(|held| held.1.into_values()).collect();
                latest.sort_unstable_by_key(|(place, _)| *place);
                latest.into_iter().try_for_each(|(_, event)| at_commit.write(cx, event))
            }));
        });
    }
}
