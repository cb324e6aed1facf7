//! Repartitioning: the stream between two stages, which carries event time along with the records.

use std::sync::Arc;

use sea_streamer_types::{Message, Record};

use super::{
    envelope::Envelope,
    event::{Data, Event, Meta, Window},
    program::{Decoded, Outlet, Wiring},
    state::Store,
};

pub(super) fn wire<V: Data>(wiring: &mut Wiring, from: super::graph::Port, values: &Store) {
    let (written, read) = (values.clone(), values.clone());
    let (node, out) = (wiring.node, Arc::<Outlet<V>>::new(wiring.outlet(false)));
    if !wiring.destinations.contains_key(&node) {
        return wiring.connect(from, move |cx, event| out.emit(cx, event.meta, event.value));
    }
    wiring.connect(from, move |cx, Event::<V> { meta, value }| {
        let window = meta.window.map(|window| (window.start, window.end));
        let mut payload =
            Envelope::Record(cx.shard, cx.time, meta.time, meta.seen, window).payload(&cx.cause)?;
        value.iter().try_for_each(|value| written.pack(&mut payload, value))?;
        let record = Record::new(payload).with_headers(meta.headers().iter().cloned());
        cx.write(node, meta.key.into_iter().fold(record, Record::with_key));
        Ok(())
    });
    let inlet = move |message: &Message| {
        let (mut meta, (envelope, bytes)) = (Meta::of(message), Envelope::open(message)?);
        if let Envelope::Record(_, _, time, seen, window) = envelope {
            (meta.time, meta.seen, meta.window) =
                (time, seen, window.map(|(start, end)| Window { start, end }));
        }
        let value = (!bytes.is_empty()).then(|| read.unpack(bytes)).transpose()?;
        let out = out.clone();
        Ok(Decoded { time: None, deliver: Box::new(move |cx, _| out.emit(cx, meta, value)) })
    };
    wiring.program.inlets.insert(node, Box::new(inlet));
}
