//! Turns the input's lines into one consumer's messages.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use sea_streamer_types::{
    BadLine, Error, ErrorKind, Message, Mode, Position, Result, Sequence, ShardId, StreamName,
    Timestamp, Until,
    backend::{Cursor, Queue, Subscription, async_trait},
    internal::Annex,
    shard_for_key,
};

use crate::{
    Format, StdioOptions,
    format::{Decoder, Line},
    input::{Input, Share, Tap},
    lines::{Piece, each_line},
};

const WARNED_STREAMS: usize = 20;

pub(crate) struct LineQueue {
    tap: Tap,
    /// An `until=` that was in the future at the start.
    finish_at: Option<Timestamp>,
    sieve: Mutex<Sieve>,
}

struct Sieve {
    options: StdioOptions,
    subscription: Subscription,
    /// The stream of a line that names none.
    unnamed: StreamName,
    decoder: Decoder,
    /// The sequence for a line that has none.
    lines_seen: u64,
    /// Room for the messages of the last piece, and a few more.
    last_count: usize,
    skipped: HashSet<StreamName>,
    numbers_lines: bool,
}

impl LineQueue {
    pub(crate) fn new(
        input: &Arc<Input>,
        options: &StdioOptions,
        numbers_lines: bool,
        subscription: &Subscription,
    ) -> Self {
        let team = (subscription.mode == Mode::Balanced).then(|| {
            let mut streams = subscription.streams.clone();
            streams.extend(subscription.pattern().map(|pattern| pattern.to_string().into()));
            streams.sort();
            (subscription.group.clone(), streams)
        });
        Self {
            tap: input.tap(team, options.max_line),
            finish_at: match subscription.until {
                Some(Until::Time(time)) if !time.remaining().is_zero() => Some(time),
                _ => None,
            },
            sieve: Mutex::new(Sieve {
                options: options.clone(),
                subscription: subscription.clone(),
                unnamed: subscription.streams.first().cloned().unwrap_or("stdin".into()),
                decoder: Decoder::new(options.format).expecting(&subscription.streams),
                lines_seen: 0,
                last_count: 0,
                skipped: HashSet::new(),
                numbers_lines,
            }),
        }
    }
}

#[async_trait]
impl Queue for LineQueue {
    async fn receive(
        &self,
        _: &[(ShardId, Option<Cursor>)],
        _: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let next = match self.finish_at.map(Timestamp::remaining) {
            Some(left) if left.is_zero() => None,
            Some(left) => tokio::time::timeout(left, self.tap.next()).await.unwrap_or(Ok(None))?,
            None => self.tap.next().await?,
        };
        Ok(next.map(|(piece, share)| self.sieve.lock().sift(piece, share)))
    }

    fn stop(&self) {
        self.tap.stop();
    }
}

impl Sieve {
    fn sift(&mut self, piece: Piece, share: Share) -> Vec<Result<Message>> {
        let now = Timestamp::now();
        match piece {
            Piece::TooLong(number) => vec![Err(BadLine::error(number, self.too_long()))],
            Piece::Lines(first, lines) => {
                let mut messages = Vec::with_capacity(self.last_count);
                for (number, line) in (first..).zip(each_line(lines)) {
                    if let Err(error) = self.add(&mut messages, (number, line), share, now) {
                        messages.push(Err(BadLine::error(number, error)));
                    }
                }
                self.last_count = messages.len() + messages.len() / 16;
                messages
            }
        }
    }

    fn too_long(&self) -> Error {
        let limit = self.options.max_line;
        let message = format!("longer than the limit of {limit} bytes; raise it with max_line");
        Error::new(ErrorKind::TooLarge, message)
    }

    #[inline]
    fn add(
        &mut self,
        messages: &mut Vec<Result<Message>>,
        (number, line): (u64, Bytes),
        share: Share,
        now: Timestamp,
    ) -> Result<()> {
        if line.len() > self.options.max_line {
            return Err(self.too_long());
        }
        let is_blank = line.is_empty()
            || matches!(self.options.format, Format::Json | Format::Kcat)
                && line.trim_ascii().is_empty();
        let Line { record, sequence } = match is_blank {
            true if self.options.keep_blank => Line::bare(line),
            true => return Ok(()),
            false => {
                self.decoder.read(line).map_err(|why| Error::new(ErrorKind::InvalidData, why))?
            }
        };
        let place = self.lines_seen;
        self.lines_seen += 1;

        if let Some(stream) = record.stream()
            && !self.options.any_stream
            && !self.subscription.includes(stream)
        {
            self.warn_of_skipping(stream);
            return Ok(());
        }
        let stream = record.stream().unwrap_or(&self.unnamed);
        let rank = match record.key() {
            _ if share.of == 1 => 0,
            Some(key) => shard_for_key(key, share.of),
            None => (place % u64::from(share.of)) as u32,
        };
        let (shard, sequence) =
            (record.shard().unwrap_or(0), sequence.unwrap_or(Sequence::new(place)));
        if rank == share.rank
            && self.is_in_range(shard, sequence, record.timestamp().unwrap_or(now))
        {
            let message = Message::unstamped(ShardId::new(stream, shard), sequence, now, record);
            messages.push(Ok(match self.numbers_lines {
                true => message.with_annex(LineNumber(number)),
                false => message,
            }));
        }
        Ok(())
    }

    #[inline]
    fn is_in_range(&self, shard: u32, sequence: Sequence, time: Timestamp) -> bool {
        let Subscription { from, until, assign, .. } = &self.subscription;
        let has_begun = match from {
            Position::Sequence(first) => sequence >= *first,
            Position::Time(first) => time >= *first,
            _ => true,
        };
        let is_over = match until {
            Some(Until::Time(end)) => time >= *end,
            Some(Until::Sequence(end)) => sequence >= *end,
            _ => false,
        };
        has_begun && !is_over && assign.as_ref().is_none_or(|shards| shards.contains(&shard))
    }

    fn warn_of_skipping(&mut self, stream: &StreamName) {
        if self.skipped.len() < WARNED_STREAMS && self.skipped.insert(stream.clone()) {
            let advice = match self.options.format {
                Format::Log => "if the bracket is part of the text, use format=raw",
                _ => "to take them too, use any_stream=true",
            };
            tracing::warn!(
                "skipping lines for stream {stream:?}, because this consumer reads {:?}; {advice}",
                self.subscription.label()
            );
        }
    }
}

pub(crate) struct LineNumber(pub(crate) u64);

impl Annex for LineNumber {}
