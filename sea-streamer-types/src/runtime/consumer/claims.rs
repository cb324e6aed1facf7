use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Message, Sequence, ShardId,
    backend::Queue,
    model::annex::Attached,
    model::ticket::{Epoch, Ticket},
};

/// Receiving waits while the originals of unacknowledged messages take this much memory.
pub(super) const MOST_ORIGINAL_BYTES: usize = 64 << 20;
/// Acknowledgements that have been passed on make room at once, unless their commit is long overdue.
const UNCOUNTED_ACKS: usize = 100_000;

struct Claim {
    shard: ShardId,
    sequence: Sequence,
    /// What its source gave, and the bytes that this takes.
    original: Option<(Attached, usize)>,
}

/// The messages that a member holds from a work queue or a source of the user's, where
/// each is acknowledged by itself.
pub(super) struct Claims {
    pub(super) epoch: Epoch,
    issued: u64,
    /// Tickets below this have reached the program.
    received: u64,
    held: BTreeMap<u64, Claim>,
    /// Whether the source hears of each acknowledgement, and judges by itself if one is too late.
    pub(super) passes_acks_on: bool,
    pub(super) source: Option<Arc<dyn Queue>>,
    original_bytes: usize,
    /// Acknowledged, but the server does not know yet.
    pub(super) acked: Vec<(ShardId, Sequence)>,
}

impl Claims {
    pub(super) fn new(passes_acks_on: bool) -> Self {
        Self {
            epoch: Epoch::fresh(),
            issued: 0,
            received: 0,
            held: BTreeMap::new(),
            passes_acks_on,
            source: None,
            original_bytes: 0,
            acked: Vec::new(),
        }
    }

    pub(super) fn hold(&mut self, message: &mut Message) {
        message.ticket = Ticket { epoch: self.epoch, number: self.issued, ..Ticket::default() };
        let original = message.annex.take_if(|_| self.passes_acks_on);
        let original = original.map(|original| (original, message.content.footprint()));
        self.original_bytes += original.as_ref().map_or(0, |(_, bytes)| *bytes);
        let (shard, sequence) = (message.shard_id().clone(), message.sequence());
        self.held.insert(self.issued, Claim { shard, sequence, original });
        self.issued += 1;
    }

    pub(super) fn received(&mut self, message: &Message) {
        self.received = message.ticket.number + 1;
    }

    pub(super) fn ack(&mut self, number: u64) {
        if let Some(claim) = self.held.remove(&number) {
            self.settle(claim);
        }
    }

    pub(super) fn holds(&self, ticket: Ticket) -> bool {
        self.epoch == ticket.epoch && self.held.contains_key(&ticket.number)
    }

    /// Forgets a message that the server has taken back.
    pub(super) fn release(&mut self, number: u64) {
        let original = self.held.remove(&number).and_then(|claim| claim.original);
        self.original_bytes -= original.map_or(0, |(_, bytes)| bytes);
    }

    pub(super) fn ack_received(&mut self) {
        let waiting = self.held.split_off(&self.received);
        std::mem::replace(&mut self.held, waiting)
            .into_values()
            .for_each(|claim| self.settle(claim));
    }

    fn settle(&mut self, Claim { shard, sequence, original }: Claim) {
        if let Some((original, bytes)) = original {
            original.0.ack();
            self.original_bytes -= bytes;
        }
        self.source.iter().for_each(|source| source.ack_now(&shard, sequence));
        self.acked.push((shard, sequence));
    }

    /// Forgets the shard's messages, whose sequences others may have taken.
    pub(super) fn void(&mut self, shard: &ShardId) {
        if !self.passes_acks_on {
            self.held.retain(|_, claim| claim.shard != *shard);
            self.acked.retain(|(of, _)| of != shard);
        }
    }

    pub(super) fn held(&self) -> Vec<(ShardId, Sequence)> {
        self.held.values().map(|claim| (claim.shard.clone(), claim.sequence)).collect()
    }

    pub(super) fn is_too_heavy(&self) -> bool {
        self.original_bytes >= MOST_ORIGINAL_BYTES
    }

    /// What counts against `max_unacked`.
    pub(super) fn len(&self) -> usize {
        let uncounted = if self.passes_acks_on { UNCOUNTED_ACKS } else { 0 };
        self.held.len() + self.acked.len().saturating_sub(uncounted)
    }
}
