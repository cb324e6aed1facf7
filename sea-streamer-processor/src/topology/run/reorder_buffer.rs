//! Puts a repartitioning's records back into the order of their senders' event times.
//!
//! One sender may be far ahead of another, so they wait among the task's rows.

use sea_streamer_types::{Bytes, Header, Message, Record, Result, ShardId, Timestamp};

use crate::topology::{
    context::Context,
    state::{Clock, RowKey, Store, read_ordered},
};

type Buffered = (Option<Bytes>, Vec<(String, Option<Bytes>)>, Bytes);

pub(super) struct ReorderBuffer {
    store: Store,
    /// The earliest record's time and row.
    first: Option<(i64, RowKey)>,
}

impl ReorderBuffer {
    pub(super) fn open(cx: &Context, shard: &ShardId) -> Result<Self> {
        // No store's name has a colon.
        let mut reorder_buffer =
            Self { store: Store::new(&format!(":{}", shard.stream())), first: None };
        reorder_buffer.find_first(cx, &reorder_buffer.store.timer(Clock::Event, i64::MIN, b""))?;
        Ok(reorder_buffer)
    }

    fn find_first(&mut self, cx: &Context, from: &[u8]) -> Result<()> {
        let found = cx.rows.scan(from, &self.store.timer(Clock::Event, i64::MAX, b""), 1)?.pop();
        self.first = found.map(|(key, row)| (read_ordered(&row), RowKey::from_slice(&key)));
        Ok(())
    }

    pub(super) fn earliest(&self) -> Option<i64> {
        self.first.as_ref().map(|(time, _)| *time)
    }

    pub(super) fn push(&mut self, cx: &mut Context, time: i64, message: &Message) -> Result<()> {
        let row = self.store.timer(Clock::Event, time, &cx.next_serial());
        let headers = message
            .headers()
            .iter()
            .map(|header| (header.name().to_owned(), header.value().map(Bytes::copy_from_slice)));
        let buffered: Buffered = (
            message.key().map(Bytes::copy_from_slice),
            headers.collect(),
            Bytes::copy_from_slice(message.payload().unwrap_or_default()),
        );
        self.store.put(&mut cx.rows, &row, &buffered, time)?;
        if self.earliest().is_none_or(|earliest| time < earliest) {
            self.first = Some((time, row));
        }
        Ok(())
    }

    pub(super) fn peek(&self, cx: &Context, shard: &ShardId) -> Result<Option<Message>> {
        let Some((_, row)) = &self.first else { return Ok(None) };
        Ok(self.store.get::<Buffered>(&cx.rows, row)?.map(|((key, headers, payload), _)| {
            let record = Record::new(payload)
                .with_headers(headers.into_iter().map(|(name, value)| Header::new(name, value)));
            Message::new(
                shard.clone(),
                0.into(),
                Timestamp::from_millis(0),
                key.into_iter().fold(record, Record::with_key),
            )
        }))
    }

    pub(super) fn pop(&mut self, cx: &mut Context) -> Result<()> {
        let Some((_, row)) = self.first.take() else { return Ok(()) };
        cx.rows.delete(&row)?;
        self.find_first(cx, &row)
    }
}
