//! Where a consumer stands in each shard that it reads from a replayable backend.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{
    Event,
    acks::AckWindow,
    inbox::{EventId, Inbox, Item},
};
use crate::{
    Loss, Message, ShardId,
    backend::{Address, Cursor, Fetched, Want},
    model::ticket::Epoch,
    runtime::shards::reader::{Step, advance, place_of},
};

pub(super) struct Lane {
    pub(super) shard: ShardId,
    /// After the last message read from the server.
    fetched: Cursor,
    /// After the last message that the program received.
    pub(super) received: Cursor,
    pub(super) window: AckWindow,
    pub(super) stored: Option<Cursor>,
    assigned_event: EventId,
    /// Present once the shard is being revoked.
    pub(super) revoking_event: Option<EventId>,
    /// The program will acknowledge no more, so the handover need not wait.
    pub(super) is_given_up: bool,
    /// False while the position is one that another program stored, and no checkpoint has replaced.
    pub(super) may_mirror: bool,
    /// The program keeps its own checkpoints, and has had one in this shard.
    pub(super) has_checkpoint: bool,
    /// False until the backend has confirmed a position that came from storage.
    is_checked: bool,
}

impl Lane {
    /// After the last message that is acknowledged along with all before it.
    pub(super) fn position(&self) -> Cursor {
        self.window.oldest().unwrap_or(self.received)
    }

    /// The position with its marks. `mirror` is whether the program keeps its own checkpoints.
    pub(super) fn position_to_store(&self, mirror: bool) -> Cursor {
        let position = Cursor { has_checkpoint: self.has_checkpoint, ..self.position() };
        position.mirror(mirror && self.may_mirror)
    }

    /// The program gets these messages. Given the lane's epoch, they await their acknowledgement.
    pub(super) fn receive(&mut self, messages: &mut [Message], epoch: Option<Epoch>) {
        let mut at = self.received;
        for message in messages.iter_mut() {
            (message.ticket.ordinal, message.ticket.identity) = (at.ordinal, at.identity);
            if let Some(epoch) = epoch {
                (message.ticket.epoch, message.ticket.number) = (epoch, self.window.open(at));
                at = at.step(message);
            } else {
                // Without acknowledgements, no position can come to rest between these.
                at.ordinal = at.ordinal.map(|ordinal| ordinal.saturating_add(1));
            }
        }
        let Some(last) = messages.last() else { return };
        let before = Cursor { ordinal: last.ticket.ordinal, ..at };
        self.received = before.step(last);
        // A reader mostly rests where a fetch ended, so that place gets the better fingerprint.
        if self.received == self.fetched {
            self.received = before.past_message(last);
        }
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    by_epoch: BTreeMap<Epoch, Lane>,
    epochs: HashMap<ShardId, Epoch>,
    paused: HashSet<ShardId>,
    /// Where each shard finishes, once that is known.
    pub(super) ends: Option<HashMap<ShardId, Cursor>>,
    /// Seeks in shards that the group has not assigned yet.
    pub(super) early_seeks: HashMap<ShardId, Cursor>,
    /// Where it stood in the shards that it has lost, until that has been checked.
    pub(super) lost: BTreeMap<ShardId, Cursor>,
    /// The slots of windows that have gone, until they are taken off the unacknowledged count.
    pub(super) dropped_slots: usize,
}

impl Lanes {
    pub(super) fn get_mut(&mut self, epoch: Epoch) -> Option<&mut Lane> {
        self.by_epoch.get_mut(&epoch)
    }

    pub(super) fn of(&mut self, shard: &ShardId) -> Option<&mut Lane> {
        self.by_epoch.get_mut(self.epochs.get(shard)?)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.by_epoch.values()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.by_epoch.values_mut()
    }

    pub(super) fn assign(
        &mut self,
        shard: ShardId,
        start: Cursor,
        stored: Option<Cursor>,
        inbox: &mut Inbox,
    ) {
        let sought = self.early_seeks.remove(&shard);
        let start = sought.unwrap_or(start);
        self.remove(&shard, inbox);
        tracing::debug!(stream = %shard.stream(), shard = shard.index(), from = %start.next, "shard assigned");
        self.insert(Lane {
            assigned_event: inbox.push_event(Event::Assigned(shard.clone())),
            shard,
            fetched: start,
            received: start,
            window: AckWindow::default(),
            stored,
            revoking_event: None,
            is_given_up: false,
            may_mirror: stored.is_none_or(|stored| stored.is_mirror),
            has_checkpoint: stored.is_some_and(|stored| stored.has_checkpoint),
            is_checked: stored.is_none() || sought.is_some(),
        });
    }

    fn insert(&mut self, lane: Lane) {
        let epoch = Epoch::fresh();
        self.epochs.insert(lane.shard.clone(), epoch);
        self.by_epoch.insert(epoch, lane);
    }

    fn take_out(&mut self, shard: &ShardId, inbox: &mut Inbox) -> Option<Lane> {
        let epoch = self.epochs.remove(shard)?;
        inbox.purge(epoch);
        self.by_epoch.remove(&epoch).inspect(|lane| self.dropped_slots += lane.window.len())
    }

    pub(super) fn remove(&mut self, shard: &ShardId, inbox: &mut Inbox) {
        let Some(lane) = self.take_out(shard, inbox) else { return };
        tracing::debug!(stream = %shard.stream(), shard = shard.index(), "shard revoked");
        // Cancelling out unseen events keeps them bounded while the program is not looking.
        if let Some(revoking) = lane.revoking_event {
            inbox.events.remove(&revoking);
        }
        if inbox.events.remove(&lane.assigned_event).is_none() {
            inbox.push_event(Event::Revoked(shard.clone()));
        }
    }

    pub(super) fn lose(&mut self, shard: &ShardId, inbox: &mut Inbox) {
        if let Some(received) = self.of(shard).map(|lane| lane.received) {
            self.lost.insert(shard.clone(), received);
        }
        self.remove(shard, inbox);
    }

    pub(super) fn clear(&mut self, inbox: &mut Inbox) {
        let shards: Vec<_> = self.iter().map(|lane| lane.shard.clone()).collect();
        shards.iter().for_each(|shard| self.remove(shard, inbox));
    }

    pub(super) fn begin_revoking(&mut self, shard: &ShardId, inbox: &mut Inbox) {
        self.unread(shard, inbox);
        if let Some(lane) = self.of(shard) {
            let tell = || inbox.push_event(Event::Revoking(shard.clone()));
            lane.revoking_event.get_or_insert_with(tell);
        }
    }

    /// Returns whether the shard is being read.
    pub(super) fn seek(&mut self, shard: &ShardId, to: Cursor, inbox: &mut Inbox) -> bool {
        let Some(lane) = self.take_out(shard, inbox) else {
            return false;
        };
        let window = AckWindow::default();
        self.insert(Lane { fetched: to, received: to, window, is_checked: true, ..lane });
        true
    }

    /// A seek to a cursor that has been stored, and so must be checked.
    pub(super) fn resume_at(&mut self, shard: &ShardId, to: Cursor, inbox: &mut Inbox) {
        self.seek(shard, to, inbox);
        if let Some(lane) = self.of(shard) {
            lane.is_checked = false;
        }
    }

    pub(super) fn pause(&mut self, shard: &ShardId, inbox: &mut Inbox) {
        self.unread(shard, inbox);
        self.paused.insert(shard.clone());
    }

    pub(super) fn resume(&mut self, shard: Option<&ShardId>) {
        match shard {
            Some(shard) => _ = self.paused.remove(shard),
            None => self.paused.clear(),
        }
    }

    /// Drops what was read ahead, to be read again if it is wanted.
    fn unread(&mut self, shard: &ShardId, inbox: &mut Inbox) {
        let had_a_loss = self.epochs.get(shard).is_some_and(|&epoch| inbox.purge(epoch));
        if let Some(lane) = self.of(shard) {
            lane.fetched = lane.received;
            // A shard that seems to be at its end is not read again, so only a check finds the loss again.
            lane.is_checked &= !had_a_loss;
        }
    }

    fn end_of(&self, shard: &ShardId) -> Option<Cursor> {
        self.ends.as_ref()?.get(shard).copied()
    }

    fn is_read_to_end(&self, lane: &Lane) -> bool {
        let is_at = |end: Cursor| lane.is_checked && lane.fetched.next >= end.next;
        self.ends.is_some() && self.end_of(&lane.shard).is_none_or(is_at)
    }

    fn is_active(&self, lane: &Lane) -> bool {
        lane.revoking_event.is_none() && !self.paused.contains(&lane.shard)
    }

    fn is_wanted(&self, lane: &Lane) -> bool {
        lane.is_checked && self.is_active(lane) && !self.is_read_to_end(lane)
    }

    /// The cursors that must be checked before their shards are read.
    pub(super) fn unchecked(&self) -> (Vec<Epoch>, Vec<(ShardId, Cursor)>) {
        let lanes =
            self.by_epoch.iter().filter(|(_, lane)| !lane.is_checked && self.is_active(lane));
        lanes.map(|(epoch, lane)| (*epoch, (lane.shard.clone(), lane.fetched))).unzip()
    }

    /// Takes in the backend's verdicts on [`unchecked`](Self::unchecked) cursors.
    pub(super) fn accept_checks(
        &mut self,
        epochs: &[Epoch],
        checked: Vec<(Cursor, Option<Loss>)>,
        address: &Address,
        inbox: &mut Inbox,
    ) {
        for (epoch, (to, loss)) in epochs.iter().zip(checked) {
            if self.by_epoch.get(epoch).is_some_and(|lane| self.is_active(lane))
                && let Some(lane) = self.by_epoch.get_mut(epoch)
            {
                lane.is_checked = true;
                let verdict = match loss {
                    Some(loss) => Fetched::Lost(0, to, address.loss(&lane.shard, loss)),
                    None => Fetched::Skipped(0, to),
                };
                advance(&lane.shard, &mut lane.fetched, None, verdict)
                    .for_each(|step| inbox.push(Item::of(*epoch, step)));
            }
        }
    }

    /// Whether the ends are known, and each is that of a shard that is read here.
    pub(super) fn have_every_end(&self) -> bool {
        self.ends
            .as_ref()
            .is_some_and(|ends| ends.keys().all(|shard| self.epochs.contains_key(shard)))
    }

    pub(super) fn are_read_to_end(&self) -> bool {
        self.ends.is_some() && self.iter().all(|lane| self.is_read_to_end(lane))
    }

    pub(super) fn wants(&self) -> (Vec<Epoch>, Vec<Want>) {
        let wanted = self.by_epoch.iter().filter(|(_, lane)| self.is_wanted(lane));
        wanted
            .map(|(epoch, lane)| {
                let want = Want {
                    shard: lane.shard.clone(),
                    from: lane.fetched,
                    until: self.end_of(&lane.shard),
                };
                (*epoch, want)
            })
            .unzip()
    }

    /// Takes in the answer to `wants`, except for shards that have moved on since it was asked.
    pub(super) fn accept(
        &mut self,
        epochs: &[Epoch],
        wants: &[Want],
        fetched: Vec<Fetched>,
        inbox: &mut Inbox,
    ) {
        let current: Vec<bool> = (epochs.iter().zip(wants))
            .map(|(epoch, want)| {
                let lane = self.by_epoch.get(epoch);
                lane.is_some_and(|lane| lane.fetched == want.from && self.is_wanted(lane))
            })
            .collect();
        for progress in fetched {
            let place = place_of(&progress);
            if current.get(place) != Some(&true) {
                continue;
            }
            let (epoch, until) = (epochs[place], wants[place].until);
            let Some(lane) = self.by_epoch.get_mut(&epoch) else { continue };
            for step in advance(&lane.shard, &mut lane.fetched, until, progress) {
                // The ends were found in what is gone, so they have to be found again.
                if matches!(step, Step::Loss(_, loss, _) if !matches!(loss, Loss::Trimmed(_))) {
                    self.ends = None;
                }
                inbox.push(Item::of(epoch, step));
            }
        }
    }
}
