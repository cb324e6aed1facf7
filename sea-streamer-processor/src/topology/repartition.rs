//! Repartitioning: the stream between two stages, which carries event time along with the records.
//!
//! A payload is the format version `1` and then MessagePack: an [`Envelope`], and a value if there is one.

use std::sync::Arc;

use sea_streamer_types::{Error, ErrorKind, Message, Record, Result};
use serde::{Deserialize, Serialize};

use super::{
    event::{Data, Event, Meta, Window},
    program::{Decoded, Outlet, Wiring},
    senders::{Cohort, Watermark},
    state::{pack, unpack},
};

const VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(super) enum Envelope {
    /// The sending task and its event time; the record's time, its shard's, and its window.
    #[serde(rename = "r")]
    Record(u32, i64, i64, i64, Option<(i64, i64)>),
    /// From a task that has transactions of its own.
    #[serde(rename = "m")]
    Watermark(u32, Watermark),
    /// From an instance, for all its tasks.
    #[serde(rename = "c")]
    Cohorts(Vec<Cohort>),
    /// Only takes up a place, to which a finite run can read.
    #[serde(rename = "e")]
    End,
}

impl Envelope {
    fn payload(&self) -> Result<Vec<u8>> {
        let mut payload = Vec::with_capacity(128);
        payload.push(VERSION);
        pack(&mut payload, self).map(|()| payload)
    }

    pub(super) fn record(&self, shard: u32) -> Result<Record> {
        Ok(Record::new(self.payload()?).with_shard(shard))
    }

    /// Also returns the value's bytes.
    pub(super) fn open(message: &Message) -> Result<(Self, &[u8])> {
        let mut rest = message.payload().and_then(|payload| payload.strip_prefix(&[VERSION]));
        let envelope = rest.as_mut().and_then(|rest| rmp_serde::from_read(rest).ok());
        envelope.zip(rest).ok_or_else(|| {
            let problem = format!(
                "message {} was written by another program, or a newer version of this one",
                message.sequence()
            );
            Error::new(ErrorKind::Unsupported, problem).with_stream(message.stream())
        })
    }
}

pub(super) fn wire<V: Data>(wiring: &mut Wiring, from: super::graph::Port) {
    let (node, out) = (wiring.node, Arc::<Outlet<V>>::new(wiring.outlet(false)));
    if !wiring.destinations.contains_key(&node) {
        return wiring.connect(from, move |cx, event| out.emit(cx, event.meta, event.value));
    }
    wiring.connect(from, move |cx, Event::<V> { meta, value }| {
        let window = meta.window.map(|window| (window.start, window.end));
        let mut payload =
            Envelope::Record(cx.shard, cx.time, meta.time, meta.seen, window).payload()?;
        value.iter().try_for_each(|value| pack(&mut payload, value))?;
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
        let value = (!bytes.is_empty()).then(|| unpack(bytes, message.stream())).transpose()?;
        let out = out.clone();
        Ok(Decoded { time: None, deliver: Box::new(move |cx, _| out.emit(cx, meta, value)) })
    };
    wiring.program.inlets.insert(node, Box::new(inlet));
}
