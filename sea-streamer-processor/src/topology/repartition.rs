//! Repartitioning: the stream between two stages, which carries event time along with the records.

use std::sync::Arc;

use sea_streamer_types::{Error, ErrorKind, Message, Record, Result};

use super::{
    envelope::Envelope,
    event::{Data, Event, Meta, Window},
    program::{Decoded, Outlet, Wiring},
    state::Store,
    tally::{Tallies, Tally},
};

pub(super) fn wire<V: Data>(wiring: &mut Wiring, from: super::graph::Port, values: &Store) {
    let (written, read) = (values.clone(), values.clone());
    let (node, out) = (wiring.node, Arc::<Outlet<V>>::new(wiring.outlet(false)));
    if !wiring.destinations.contains_key(&node) {
        return wiring.connect(from, move |cx, event| out.emit(cx, event.meta, event.value));
    }
    let (grouping, tallies) = (wiring.tallied.remove(&node), Arc::new(wiring.outlet(true)));
    if grouping.is_some() {
        wiring
            .program
            .before_commit
            .push(Box::new(move |cx| Tallies::send(cx, node).map(|()| cx.held[node] = None)));
    }
    wiring.connect(from, move |cx, Event::<V> { meta, value }| {
        if let Some(grouping) = grouping {
            if value.is_some() && Tallies::add(cx, node, grouping, &meta) {
                return Ok(());
            }
            Tallies::send(cx, node)?;
        }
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
        if let Envelope::Tally(_, _, time, seen, earliest, count) = envelope {
            return open_tally(&tallies, Meta { time, seen, ..meta }, Tally { earliest, count });
        }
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

fn open_tally(out: &Arc<Outlet<Tally>>, meta: Meta, tally: Tally) -> Result<Decoded> {
    if out.is_unused() {
        let problem = "a repartitioning has counts that an earlier topology has yet to add up; \
            stop the input, and let that finish what is on its way";
        return Err(Error::new(ErrorKind::Unsupported, problem));
    }
    let out = out.clone();
    Ok(Decoded { time: None, deliver: Box::new(move |cx, _| out.emit(cx, meta, Some(tally))) })
}
