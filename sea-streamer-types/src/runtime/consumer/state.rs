//! Everything that a consumer's handle and its tasks share, under one lock. One lock is what makes
//! a seek or a revocation atomic with respect to receiving.

use std::{task::Waker, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    AckMode, ConsumerOptions, Event,
    claims::{Claims, MOST_ORIGINAL_BYTES},
    inbox::{Inbox, Item, Run},
    lanes::Lanes,
};
use crate::{
    Error, Health, Message, Result, ShardId, Status,
    model::ticket::Ticket,
    runtime::{health::HealthReporter, shards::reader::Steering},
    telemetry::{ERRORS, Traffic},
};

pub(super) const ACK_ADVICE: &str =
    "call ack() on each message when it is done with, or set ack=auto";

pub(super) struct Shared {
    state: Mutex<State>,
    pub(super) steering: Steering,
    pub(super) closing: CancellationToken,
    pub(super) health: Health,
    /// Shows a failure for as long as the program has the consumer.
    pub(super) reporter: Mutex<Option<HealthReporter>>,
}

/// What is done with acknowledgements.
pub(super) enum Tracking {
    Nothing,
    Positions,
    Claims(Claims),
}

pub(super) struct State {
    pub(super) inbox: Inbox,
    pub(super) lanes: Lanes,
    pub(super) tracking: Tracking,
    /// The slots in all the lanes' windows.
    unacked: usize,
    max_unacked: usize,
    prefetch: usize,
    auto_ack: bool,
    pub(super) paused: bool,
    pub(super) is_stopped: bool,
    /// The program is waiting for up to this many messages.
    pub(super) asked_for: usize,
    pub(super) has_received: bool,
    pub(super) has_acked: bool,
    /// The queue has ended; or, with lanes, nothing is left in shards other than these.
    pub(super) rest_is_done: bool,
    pub(super) reads_lanes: bool,
    pub(super) failure: Option<Error>,
    failed_at: Option<Instant>,
    stall: Option<(Instant, bool)>,
    pub(super) waker: Option<Waker>,
    traffic: Traffic,
    /// Under `balance=messages`, the shards that it takes from.
    pub(super) shared_shards: Vec<ShardId>,
}

pub(super) enum Taken {
    Messages,
    Event(Event),
    End,
}

impl Shared {
    pub(super) fn new(
        options: &ConsumerOptions,
        tracking: Tracking,
        reads_lanes: bool,
        traffic: Traffic,
    ) -> Self {
        let state = State {
            inbox: Inbox::default(),
            lanes: Lanes::default(),
            tracking,
            unacked: 0,
            max_unacked: options.max_unacked as usize,
            prefetch: options.prefetch,
            auto_ack: options.ack == AckMode::Auto,
            paused: false,
            is_stopped: false,
            asked_for: 0,
            has_received: false,
            has_acked: false,
            rest_is_done: false,
            reads_lanes,
            failure: None,
            failed_at: None,
            stall: None,
            waker: None,
            traffic,
            shared_shards: Vec::new(),
        };
        Self {
            state: Mutex::new(state),
            steering: Steering::default(),
            closing: CancellationToken::new(),
            health: options.health.clone(),
            reporter: Mutex::new(None),
        }
    }

    /// For a look, or a change that nobody needs waking for.
    pub(super) fn lock(&self) -> parking_lot::MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Makes a change and lets the program see it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        result
    }

    /// Changes which shards are read, or from where.
    pub(super) fn steer<T>(&self, change: impl FnOnce(&mut Lanes, &mut Inbox) -> T) -> T {
        self.steer_state(|state| change(&mut state.lanes, &mut state.inbox))
    }

    fn steer_state<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = self.update(|state| {
            let result = change(state);
            state.unacked -= std::mem::take(&mut state.lanes.dropped_slots);
            result
        });
        self.steering.steer();
        result
    }

    pub(super) fn fail(&self, error: Error) {
        if self.lock().failure.is_none() && !self.closing.is_cancelled() {
            ERRORS.count_error("reading", &error);
            self.reporter
                .lock()
                .iter()
                .for_each(|reporter| reporter.set(Status::Failed(error.clone())));
        }
        self.update(|state| {
            state.failure.get_or_insert(error);
            state.failed_at.get_or_insert_with(Instant::now);
        });
    }

    /// [`drop_lanes`](Self::drop_lanes) for shards that were not given up in good order.
    pub(super) fn lose_lanes(&self, shards: &[ShardId]) {
        self.steer_state(|state| {
            state.rest_is_done = false;
            shards.iter().for_each(|shard| state.lanes.lose(shard, &mut state.inbox));
        });
    }

    /// Stops reading shards that this member no longer has.
    pub(super) fn drop_lanes(&self, shards: &[ShardId]) {
        self.steer_state(|state| {
            state.rest_is_done = false;
            shards.iter().for_each(|shard| state.lanes.remove(shard, &mut state.inbox));
        });
    }

    pub(super) fn ack<'a>(&self, messages: impl IntoIterator<Item = &'a Message>) {
        self.ack_tickets(messages.into_iter().map(|message| message.ticket));
    }

    pub(super) fn ack_tickets(&self, tickets: impl Iterator<Item = Ticket>) {
        let mut state = self.lock();
        let was_blocked = state.room_for_unacked() == 0;
        tickets.for_each(|ticket| state.ack(ticket));
        if was_blocked {
            drop(state);
            self.update(|_| ());
        }
    }
}

impl State {
    fn ack(&mut self, ticket: Ticket) {
        self.has_acked = true;
        match &mut self.tracking {
            Tracking::Claims(claims) if claims.epoch == ticket.epoch => claims.ack(ticket.number),
            Tracking::Positions => {
                if let Some(lane) = self.lanes.get_mut(ticket.epoch) {
                    self.unacked -= lane.window.ack(ticket.number);
                    // A program that keeps checkpoints writes one before it acknowledges.
                    lane.has_checkpoint = true;
                }
            }
            _ => {}
        }
    }

    /// The program asks for more.
    pub(super) fn ask(&mut self) {
        if !self.auto_ack || !self.has_received {
            return;
        }
        self.has_acked = true;
        if let Tracking::Claims(claims) = &mut self.tracking {
            claims.ack_received();
        }
        if self.unacked > 0 {
            self.unacked -= self.lanes.iter_mut().map(|lane| lane.window.ack_all()).sum::<usize>();
        }
    }

    pub(super) fn room_for_unacked(&self) -> usize {
        match &self.tracking {
            Tracking::Nothing => usize::MAX,
            Tracking::Claims(claims) if claims.is_too_heavy() => 0,
            _ => self.max_unacked.saturating_sub(self.unacked()),
        }
    }

    pub(super) fn unacked(&self) -> usize {
        if let Tracking::Claims(claims) = &self.tracking { claims.len() } else { self.unacked }
    }

    /// Whether it has failed, and the program is done with what came before that, or has had `patience`.
    pub(super) fn is_done_failing(&self, patience: Duration) -> bool {
        let is_settled = self.inbox.messages() == 0 && self.unacked() == 0;
        self.failed_at.is_some_and(|at| is_settled || at.elapsed() >= patience)
    }

    pub(super) fn has_room(&self) -> bool {
        self.inbox.bytes() < self.prefetch
    }

    fn input_has_ended(&self) -> bool {
        self.rest_is_done && (!self.reads_lanes || self.lanes.are_read_to_end())
    }

    /// How many messages could be received now. Claims were counted when they were made.
    fn allowance(&self) -> usize {
        match self.tracking {
            _ if self.paused || self.is_stopped => 0,
            Tracking::Claims(_) => usize::MAX,
            _ => self.room_for_unacked(),
        }
    }

    /// Whether [`take`](Self::take) has something to return. Passes over what is not of interest.
    pub(super) fn is_ready(&mut self, max: usize, wants_events: bool) -> bool {
        if !wants_events && !self.inbox.events.is_empty() {
            self.inbox.events.clear();
        }
        if max == 0 || !self.inbox.events.is_empty() {
            return !self.inbox.events.is_empty();
        }
        loop {
            match self.inbox.front() {
                _ if self.is_stopped => return true,
                None => return self.failure.is_some() || self.input_has_ended(),
                Some(Item::Messages(..)) => return self.allowance() > 0 || self.failure.is_some(),
                Some(Item::Error(_) | Item::Jump(_, _, Some(_))) => return true,
                Some(_) => _ = self.pop_notice(),
            }
        }
    }

    /// Whether waiting longer could not make a batch of `max` any bigger.
    pub(super) fn is_batch_complete(&self, max: usize) -> bool {
        self.inbox.messages() >= max.min(self.allowance())
            || !self.has_room()
            || self.inbox.is_interrupted()
            || self.failure.is_some()
            || self.input_has_ended()
            || matches!(self.tracking, Tracking::Claims(_)) && !self.may_claim_more()
    }

    /// A work queue leaves to other members what is not needed at once, and so fills no batch.
    pub(super) fn may_claim_more(&self) -> bool {
        let is_own = matches!(&self.tracking, Tracking::Claims(claims) if claims.passes_acks_on);
        self.inbox.messages() == 0 || is_own && self.room_for_unacked() > 0
    }

    fn pop_notice(&mut self) -> Option<Error> {
        match self.inbox.pop()? {
            Item::Jump(epoch, to, loss) => {
                if let Some(lane) = self.lanes.get_mut(epoch) {
                    lane.received = to;
                }
                loss
            }
            Item::Error(error) => Some(error),
            Item::Messages(..) => None,
        }
    }

    /// Has `remove` take up to `max` messages, so many at a time from the front of a run, or returns what
    /// stands before the next. Call it only when [`is_ready`](Self::is_ready).
    pub(super) fn take(
        &mut self,
        max: usize,
        mut remove: impl FnMut(&mut Run, usize),
    ) -> Result<Taken> {
        if let Some((_, event)) = self.inbox.events.pop_first() {
            return Ok(Taken::Event(event));
        }
        let limit = max.min(self.allowance());
        let mut taken = 0;
        while taken < limit {
            match self.inbox.front() {
                Some(&Item::Messages(epoch, _)) => {
                    let wanted = limit - taken;
                    taken += self.inbox.take_messages(|run| {
                        let count = wanted.min(run.len());
                        let messages = &mut run.as_mut_slice()[..count];
                        match (self.lanes.get_mut(epoch), &mut self.tracking) {
                            (Some(lane), Tracking::Positions) => {
                                lane.receive(messages, Some(epoch));
                                self.unacked += count;
                            }
                            (Some(lane), _) => lane.receive(messages, None),
                            (None, Tracking::Claims(claims)) => {
                                messages.last().into_iter().for_each(|last| claims.received(last));
                            }
                            (None, _) => {}
                        }
                        self.traffic.count(
                            messages.iter().map(|message| (message.stream(), message.size())),
                        );
                        remove(run, count);
                    });
                }
                Some(item) if !item.interrupts() => _ = self.pop_notice(),
                _ => break,
            }
        }
        if taken > 0 {
            // A gap right behind these belongs to them: their acknowledgement should pass it.
            while matches!(self.inbox.front(), Some(Item::Jump(_, _, None))) {
                self.pop_notice();
            }
            self.lanes.early_seeks.clear();
            self.has_received = true;
            return Ok(Taken::Messages);
        }
        if !self.is_stopped
            && self.inbox.front().is_some_and(Item::interrupts)
            && let Some(error) = self.pop_notice()
        {
            ERRORS.count_error("reading", &error);
            return Err(error);
        }
        self.failure.clone().map_or(Ok(Taken::End), Err)
    }

    /// Warns, once for each stall, if the program waits for messages that only its own
    /// acknowledgements can let through.
    pub(super) fn check_for_stall(&mut self) {
        if self.asked_for == 0 || self.room_for_unacked() > 0 {
            self.stall = None;
            return;
        }
        let patience = Duration::from_secs(if self.has_acked { 30 } else { 1 });
        let (since, warned) = self.stall.get_or_insert((Instant::now(), false));
        if since.elapsed() >= patience && !std::mem::replace(warned, true) {
            let limit = match &self.tracking {
                Tracking::Claims(claims) if claims.is_too_heavy() => {
                    format!("{} MiB of", MOST_ORIGINAL_BYTES >> 20)
                }
                _ => format!("max_unacked={}", self.max_unacked),
            };
            tracing::warn!(
                "the consumer is stalled at {limit} unacknowledged messages; {ACK_ADVICE}"
            );
        }
    }
}
