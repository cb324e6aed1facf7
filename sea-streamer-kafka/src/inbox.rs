//! Takes fetched messages from librdkafka in batches.
//!
//! rdkafka polls for one at a time, and reads the clock three times and allocates for each. That took
//! a fifth more CPU for each message. Its own accessor also panics on a header name that is not UTF-8.
#![allow(unsafe_code)]

use std::{
    borrow::Cow,
    ffi::{CStr, CString, c_void},
    ptr,
    sync::Arc,
};

use bytes::{Bytes, BytesMut};
use rdkafka::{bindings as sys, error::KafkaError, message::BorrowedMessage};
use sea_streamer_types::{Header, Message, Record, Result, ShardId, Timestamp};

use crate::{
    client::Fetcher,
    ffi::{NO_ERROR, lossy},
    offsets::cursor,
    own_types::{Provenance, TimestampType},
    queue::Queue,
    record_layout::{Parts, leaves_no_room_for_headers},
};

const ARENA_BYTES: usize = 64 << 10;
const BATCH: usize = 128;

/// A message, or a partition's error, that librdkafka owns.
#[derive(Clone, Copy)]
pub(crate) struct Raw<'a> {
    native: &'a sys::rd_kafka_message_t,
    may_have_headers: bool,
}

impl<'a> Raw<'a> {
    pub(crate) fn of(message: &'a BorrowedMessage<'_>) -> Self {
        // SAFETY: the message lives for as long as it is borrowed.
        Self::new(unsafe { &*message.ptr() })
    }

    fn new(native: &'a sys::rd_kafka_message_t) -> Self {
        Self { native, may_have_headers: true }
    }

    #[inline]
    fn followed_by(self, next: Option<Self>) -> Self {
        let next = next.filter(|next| next.native.err == NO_ERROR);
        let has_none =
            next.is_some_and(|next| leaves_no_room_for_headers(self.parts(), next.parts()));
        debug_assert!(!has_none || self.headers().is_empty());
        Self { may_have_headers: !has_none, ..self }
    }

    /// The same for all messages of one partition.
    pub(crate) fn source(self) -> (usize, u32) {
        (self.native.rkt as usize, self.native.partition.unsigned_abs())
    }

    pub(crate) fn topic(self) -> Cow<'a, str> {
        // SAFETY: a message, or an error that has a topic, holds that topic, whose name is a C string.
        unsafe { CStr::from_ptr(sys::rd_kafka_topic_name(self.native.rkt)) }.to_string_lossy()
    }

    pub(crate) fn offset(self) -> i64 {
        self.native.offset
    }

    pub(crate) fn parts(self) -> Parts<'a> {
        let part = |(start, length): (*mut c_void, _)| {
            // SAFETY: each is null, or that many bytes that the message holds.
            (!start.is_null())
                .then(|| unsafe { std::slice::from_raw_parts(start.cast::<u8>(), length) })
        };
        [(self.native.key, self.native.key_len), (self.native.payload, self.native.len)].map(part)
    }

    fn millis(self) -> Option<i64> {
        // SAFETY: the message is alive, and the kind of timestamp need not be asked for.
        Some(unsafe { sys::rd_kafka_message_timestamp(self.native, ptr::null_mut()) })
            .filter(|&millis| millis != -1)
    }

    pub(crate) fn provenance(self) -> Provenance {
        use sys::rd_kafka_timestamp_type_t::*;
        let mut kind = RD_KAFKA_TIMESTAMP_NOT_AVAILABLE;
        // SAFETY: the message is alive.
        let epoch = unsafe {
            sys::rd_kafka_message_timestamp(self.native, &mut kind);
            sys::rd_kafka_message_leader_epoch(self.native)
        };
        let timestamp_type = self.millis().and(match kind {
            RD_KAFKA_TIMESTAMP_CREATE_TIME => Some(TimestampType::CreateTime),
            RD_KAFKA_TIMESTAMP_LOG_APPEND_TIME => Some(TimestampType::LogAppendTime),
            RD_KAFKA_TIMESTAMP_NOT_AVAILABLE => None,
        });
        Provenance { timestamp_type, leader_epoch: epoch.try_into().ok() }
    }

    /// Copies into a shared block, which spares an allocation for each message.
    #[inline(always)]
    pub(crate) fn to_message(self, shard: &ShardId, arena: &mut BytesMut) -> Message {
        let mut copy = |bytes: &[u8]| {
            if arena.capacity() < bytes.len() {
                *arena = BytesMut::with_capacity(ARENA_BYTES.max(bytes.len()));
            }
            arena.extend_from_slice(bytes);
            arena.split().freeze()
        };
        let [key, payload] = self.parts();
        let mut record = payload.map(&mut copy).map_or_else(Record::tombstone, Record::new);
        if let Some(key) = key {
            record = record.with_key(copy(key));
        }
        let (record, sequence) = (record.with_headers(self.headers()), cursor(self.offset()).next);
        match self.millis().map(Timestamp::from_millis) {
            Some(time) => Message::new(shard.clone(), sequence, time, record),
            None => Message::unstamped(shard.clone(), sequence, Timestamp::now(), record),
        }
    }

    #[inline]
    fn headers(self) -> Vec<Header> {
        let (mut list, mut headers) = (ptr::null_mut(), Vec::new());
        // SAFETY: the message is alive and owns the list. Each name is a C string and each value is null
        // or `size` bytes long, and both are copied before the borrow ends.
        unsafe {
            if !self.may_have_headers
                || sys::rd_kafka_message_headers(self.native, &mut list) != NO_ERROR
            {
                return headers;
            }
            let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
            while sys::rd_kafka_header_get_all(
                list,
                headers.len(),
                &mut name,
                &mut value,
                &mut size,
            ) == NO_ERROR
            {
                let value =
                    (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size));
                headers.push(Header::new(lossy(name), value.map(Bytes::copy_from_slice)));
            }
        }
        headers
    }
}

pub(crate) struct Failure {
    pub(crate) error: KafkaError,
    /// The partition concerned, if that is known.
    pub(crate) shard: Option<ShardId>,
}

impl Failure {
    fn of(raw: Raw<'_>) -> Self {
        let has_source = !raw.native.rkt.is_null() && raw.native.partition >= 0;
        Self {
            error: KafkaError::MessageConsumption(raw.native.err.into()),
            shard: has_source.then(|| ShardId::new(&*raw.topic(), raw.source().1)),
        }
    }
}

/// A queue for fetched messages alone. The client's own also has its events, which a batch would lose.
pub(crate) struct Inbox(Queue);

impl Inbox {
    pub(crate) fn new(fetcher: Arc<Fetcher>) -> Self {
        let queue_nonempty = fetcher.queue_nonempty.clone();
        Self(Queue::new(fetcher, queue_nonempty))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Call it around each assignment. If librdkafka makes the partition anew, its messages go to the
    /// client's own queue again.
    pub(crate) fn divert(&self, shard: &ShardId) {
        let Ok(topic) = CString::new(shard.stream().as_str()) else { return };
        // SAFETY: the client and our queue are alive, and the partition's handle is destroyed after use.
        unsafe {
            let client = self.0.native_client();
            let partition =
                sys::rd_kafka_queue_get_partition(client, topic.as_ptr(), shard.index() as i32);
            if !partition.is_null() {
                sys::rd_kafka_queue_forward(partition, self.0.native());
                sys::rd_kafka_queue_destroy(partition);
            }
        }
    }

    /// Lends `each` what is there, without waiting, and returns how many that was.
    pub(crate) fn take(
        &self,
        mut each: impl FnMut(Result<Raw<'_>, Failure>) -> Result<()>,
    ) -> Result<usize> {
        let (mut messages, mut outcome) = ([ptr::null_mut(); BATCH], Ok(()));
        // SAFETY: the array has the stated room.
        let count = unsafe {
            sys::rd_kafka_consume_batch_queue(self.0.native(), 0, messages.as_mut_ptr(), BATCH)
        };
        let messages = &messages[..count.max(0) as usize];
        for (place, &message) in messages.iter().enumerate() {
            // SAFETY: each is ours until it is destroyed, and is not used after that.
            unsafe {
                let (raw, next) = (Raw::new(&*message), messages.get(place + 1));
                outcome = outcome.and_then(|()| match raw.native.err {
                    NO_ERROR => each(Ok(raw.followed_by(next.map(|&next| Raw::new(&*next))))),
                    _ => each(Err(Failure::of(raw))),
                });
                sys::rd_kafka_message_destroy(message);
            }
        }
        outcome.map(|()| messages.len())
    }
}
