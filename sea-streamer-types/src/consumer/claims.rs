use std::collections::BTreeMap;

use super::acks::{Epoch, Ticket};
use crate::{Message, Sequence, ShardId};

/// The messages that a member holds from a work queue, where each is acknowledged by itself.
pub(super) struct Claims {
    pub(super) epoch: Epoch,
    issued: u64,
    /// Tickets below this have reached the program.
    received: u64,
    held: BTreeMap<u64, (ShardId, Sequence)>,
    /// Acknowledged, but the server does not know yet.
    pub(super) acked: Vec<(ShardId, Sequence)>,
}

impl Claims {
    pub(super) fn new() -> Self {
        Self {
            epoch: Epoch::fresh(),
            issued: 0,
            received: 0,
            held: BTreeMap::new(),
            acked: Vec::new(),
        }
    }

    pub(super) fn hold(&mut self, message: &mut Message) {
        message.ticket = Ticket { epoch: self.epoch, number: self.issued, ..Ticket::default() };
        self.held.insert(self.issued, (message.shard_id().clone(), message.sequence()));
        self.issued += 1;
    }

    pub(super) fn received(&mut self, message: &Message) {
        self.received = message.ticket.number + 1;
    }

    pub(super) fn ack(&mut self, number: u64) {
        self.acked.extend(self.held.remove(&number));
    }

    pub(super) fn ack_received(&mut self) {
        let waiting = self.held.split_off(&self.received);
        self.acked.extend(std::mem::replace(&mut self.held, waiting).into_values());
    }

    /// Forgets the shard's messages, whose sequences others may have taken.
    pub(super) fn void(&mut self, shard: &ShardId) {
        self.held.retain(|_, (of, _)| of != shard);
        self.acked.retain(|(of, _)| of != shard);
    }

    pub(super) fn held(&self) -> Vec<(ShardId, Sequence)> {
        self.held.values().cloned().collect()
    }

    /// Everything that takes memory here.
    pub(super) fn len(&self) -> usize {
        self.held.len() + self.acked.len()
    }
}
