//! One shard that a task reads: its next record, its event time, and whether it must be waited for.

use std::{sync::Arc, time::Duration};

use sea_streamer_types::{
    Acker, Error, ErrorKind, Loss, Message, Result, ShardId, Streamer,
    backend::Cursor,
    internal::{Limits, Step, Tickets},
};
use tokio::time::Instant;

use super::{
    Run,
    feed::{Flow, Item, Tap},
    layout::{Origin, OriginKind},
    reorder_buffer::ReorderBuffer,
    restore::Place,
    scrutiny::Scrutiny,
    silence::Silence,
    watermark::{Combined, Combiner},
};
use crate::{
    checkpoint,
    supervisor::skip_bad_line,
    topology::{
        attempt::{Savepoint, Subject, catching},
        context::Context,
        envelope::Envelope,
        event::NO_TIME,
        program::Decoded,
        senders::{Activity, Senders, Watermark},
    },
};

struct Head {
    /// Its shard's event time, or its sender's, which is the order that inputs are merged in.
    time: i64,
    message: Message,
    /// It is in the reorder buffer, and the cursor has passed it.
    is_buffered: bool,
    decoded: Decoded,
}

#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub(super) idle: Duration,
    pub(super) silence: Option<Silence>,
    pub(super) needs_watermarks: bool,
    /// Whether it matters that a key is in its usual shard, whose task has that key's rows.
    pub(super) has_keyed_state: bool,
}

pub(super) struct Input {
    tap: Tap,
    origin: Arc<Origin>,
    pub(super) shard: ShardId,
    /// Empty unless its position is kept in a checkpoint.
    identity: String,
    /// After the last message that has had its effect, once it is [settled](Self::settle).
    pub(super) cursor: Cursor,
    /// That message, until then. Only the last one before a commit is worth a fingerprint.
    last: Option<Message>,
    /// For a queue, the messages that have had their effect since the last seal.
    passed: Option<(Acker, Tickets)>,
    /// Where the commit that is under way ends, and a queue's messages in it.
    sealed: (Cursor, Tickets),
    /// How many messages have had their effect in that commit, and since.
    uncommitted: (u32, u32),
    max_unacked: u32,
    unread: std::vec::IntoIter<Message>,
    head: Option<Head>,
    flow: Flow,
    /// The shard's event time, without the head.
    time: i64,
    /// For a repartitioning that carries watermarks, where the sending tasks stood at this point.
    senders: Senders,
    combiner: Combiner,
    idle: Duration,
    silence: Option<Silence>,
    scrutiny: Scrutiny,
    reorder_buffer: Option<ReorderBuffer>,
    /// No record has followed some instance's mark of where a finite run ends.
    has_passed_an_end: bool,
    /// The shard no longer holds what was read, so nothing more may be committed.
    pub(super) is_rewound: bool,
    /// What was trimmed away before this instance read it. A later holder of the task may have read it.
    pub(super) missed: Vec<Error>,
    opened: Instant,
    heard: Instant,
}

impl Input {
    pub(super) fn new(
        tap: Tap,
        origin: Arc<Origin>,
        shard: ShardId,
        identity: String,
        cursor: Cursor,
        place: Option<Place>,
        settings: Settings,
    ) -> Self {
        let mut senders = match origin.kind {
            OriginKind::Repartition { senders, .. } if settings.needs_watermarks => {
                Senders::unheard(senders)
            }
            _ => Senders::default(),
        };
        let time = place.as_ref().map_or(NO_TIME, |place| place.time);
        if let Some(Place { senders: tasks, cohorts, .. }) = place {
            (0..).zip(tasks).for_each(|(task, watermark)| senders.hear_task(task, watermark));
            cohorts.into_iter().for_each(|cohort| senders.hear_cohort(cohort));
        }
        // A repartitioning gets the effect of silence from its senders.
        let silence =
            settings.silence.filter(|_| !matches!(origin.kind, OriginKind::Repartition { .. }));
        let (now, unread) = (Instant::now(), Vec::new().into_iter());
        Self {
            passed: tap.acker().map(|acker| (acker, Tickets::default())),
            sealed: (cursor, Tickets::default()),
            uncommitted: (0, 0),
            max_unacked: Limits::of(&origin.subscription).max_unacked,
            tap,
            origin,
            shard,
            identity,
            cursor,
            last: None,
            unread,
            head: None,
            flow: Flow::Behind,
            time,
            senders,
            combiner: Combiner::new(settings.idle, now),
            idle: settings.idle,
            silence,
            scrutiny: Scrutiny::new(settings.has_keyed_state),
            reorder_buffer: None,
            has_passed_an_end: false,
            is_rewound: false,
            missed: Vec::new(),
            opened: now,
            heard: now,
        }
    }

    /// Puts a repartitioning's records into their senders' order, if the stage minds that or an earlier
    /// version of it has left some waiting.
    pub(super) fn restore_order(&mut self, cx: &Context, minds_order: bool) -> Result<()> {
        let has_several = matches!(self.origin.kind, OriginKind::Repartition { senders: 2.., .. });
        let reorder_buffer =
            has_several.then(|| ReorderBuffer::open(cx, &self.shard)).transpose()?;
        self.reorder_buffer = reorder_buffer
            .filter(|reorder_buffer| minds_order || reorder_buffer.earliest().is_some());
        Ok(())
    }

    #[inline]
    fn pass(&mut self, message: Message) {
        self.uncommitted.1 += 1;
        if let Some((_, tickets)) = &mut self.passed {
            tickets.add(&message);
        }
        if let Some(earlier) = self.last.replace(message) {
            self.cursor = self.cursor.past(earlier.sequence());
        }
    }

    /// Brings the cursor up to date.
    pub(super) fn settle(&mut self) {
        if let Some(last) = self.last.take() {
            self.cursor = self.cursor.past_message(&last);
        }
    }

    /// Puts the records that wait to be merged among the rows.
    pub(super) fn save(&mut self, cx: &mut Context) -> Result<()> {
        self.reorder_buffer.as_mut().map_or(Ok(()), |buffer| buffer.save(cx))
    }

    /// All that has been delivered goes into a commit.
    pub(super) fn seal(&mut self) {
        let tickets = self.passed.as_mut().map(|(_, tickets)| std::mem::take(tickets));
        self.sealed = (self.cursor, tickets.unwrap_or_default());
        self.uncommitted = (self.uncommitted.1, 0);
    }

    /// Call it when that commit has succeeded.
    pub(super) fn ack(&mut self) {
        self.tap.commit(self.sealed.0);
        self.uncommitted.0 = 0;
        if let Some((acker, _)) = &self.passed {
            std::mem::take(&mut self.sealed.1).acknowledge(acker);
        }
    }

    pub(super) fn place(&self) -> Place {
        Place {
            position: checkpoint::encode(&self.identity, self.cursor),
            time: self.time,
            senders: Vec::new(),
            cohorts: self.senders.cohorts().cloned().collect(),
        }
    }

    pub(super) fn is_pipe(&self) -> bool {
        self.origin.is_pipe()
    }

    pub(super) fn takes_acks(&self) -> bool {
        self.passed.is_some()
    }

    fn is_repartition(&self) -> bool {
        matches!(self.origin.kind, OriginKind::Repartition { .. })
    }

    /// All that had arrived by this time has been delivered.
    pub(super) fn done_until(&self) -> Option<i64> {
        if self.has_ended() {
            return Some(i64::MAX);
        }
        if self.is_pipe() {
            // A pipe has no end to look for, so it is done whenever it has run dry.
            let has_begun = self.flow != Flow::Behind || self.heard > self.opened;
            let is_dry = self.head.is_none() && self.unread.len() == 0 && self.tap.is_empty();
            return (has_begun && is_dry).then_some(i64::MAX);
        }
        let is_reordering =
            self.reorder_buffer.as_ref().and_then(ReorderBuffer::earliest).is_some();
        self.tap.done_until().filter(|_| self.promised() == i64::MAX && !is_reordering)
    }

    /// The moments at which its watermark may change without a message.
    pub(super) fn deadlines(&self) -> impl Iterator<Item = Instant> {
        let silence = self.silence.filter(|_| self.time != NO_TIME);
        [self.heard + self.idle, self.opened + self.idle]
            .into_iter()
            .chain(self.combiner.deadline())
            .chain(silence.map(|it| self.heard + it.next_step(self.heard.elapsed())))
    }

    /// Its own shard or, behind a repartitioning, that of the slowest sender.
    pub(super) fn slowest_shard(&mut self, now: Instant) -> ShardId {
        let place = self.combine_senders(now).slowest;
        let sender = place.and_then(|place| self.senders.representatives().nth(place)?.0);
        sender.map_or(self.shard.clone(), |sender| ShardId::new(self.shard.stream(), sender))
    }

    fn combine_senders(&mut self, now: Instant) -> Combined {
        // A sender that was idle before a crash is given time to say that it no longer is.
        let has_waited = now.saturating_duration_since(self.opened) >= self.idle;
        let least = if has_waited { Activity::Idle } else { Activity::CaughtUp };
        let watermarks = self
            .senders
            .representatives()
            .map(|(_, sender)| Watermark { activity: sender.activity.max(least), ..sender });
        self.combiner.combine(watermarks, now)
    }

    pub(super) fn is_behind(&self) -> bool {
        self.head.is_some() || self.flow == Flow::Behind
    }

    pub(super) fn has_ended(&self) -> bool {
        self.head.is_none()
            && matches!(self.flow, Flow::Ended { .. })
            && self.reorder_buffer.as_ref().and_then(ReorderBuffer::earliest).is_none()
    }

    pub(super) fn is_at_until(&self) -> bool {
        self.has_passed_an_end || self.tap.ends_at(&self.shard, self.cursor)
    }

    pub(super) fn next_time(&self) -> Option<i64> {
        self.head.as_ref().map(|head| head.time)
    }

    /// No sender that has a backlog will send anything before this time.
    fn promised(&self) -> i64 {
        if matches!(self.flow, Flow::Ended { .. }) { i64::MAX } else { self.senders.promised() }
    }

    /// Whether it has no record yet, but may soon have one that should come before `time`.
    pub(super) fn may_precede(&self, time: i64) -> bool {
        self.head.is_none() && (self.flow == Flow::Behind || self.promised() <= time)
    }

    pub(super) fn await_next(&self) {
        self.tap.await_next();
    }

    #[inline]
    pub(super) fn watermark(&mut self, now: Instant) -> Watermark {
        let own = match self.flow {
            _ if self.is_behind() => Activity::Behind,
            Flow::Ended { .. } if self.is_pipe() => Activity::Idle,
            Flow::Ended { has_more: true } => Activity::CaughtUp,
            _ if now.saturating_duration_since(self.heard) >= self.idle => Activity::Idle,
            _ => Activity::CaughtUp,
        };
        if self.senders.is_empty() {
            let silence = self.silence.filter(|_| self.flow == Flow::CaughtUp);
            let reached = || {
                silence.map_or(self.time, |it| {
                    it.time(self.time, now.saturating_duration_since(self.heard))
                })
            };
            return Watermark { time: self.next_time().unwrap_or_else(reached), activity: own };
        }
        let senders = self.combine_senders(now).watermark;
        let activity = if own == Activity::Behind || matches!(self.flow, Flow::Ended { .. }) {
            own
        } else {
            senders.activity
        };
        Watermark {
            time: self
                .reorder_buffer
                .as_ref()
                .and_then(ReorderBuffer::earliest)
                .map_or(senders.time, |buffered| buffered.min(senders.time)),
            activity,
        }
    }

    /// Looks for the next record. After an error, all that came before it can still be committed.
    #[inline]
    pub(super) fn fill(&mut self, run: &Run, cx: &mut Context) -> Result<()> {
        while self.head.is_none() && !cx.is_full() {
            let earliest = self.reorder_buffer.as_ref().and_then(ReorderBuffer::earliest);
            if let Some(time) = earliest.filter(|&time| time < self.promised())
                && let Some(reorder_buffer) = &mut self.reorder_buffer
                && let Some(message) = reorder_buffer.take(cx, &self.shard)?
            {
                self.take_forwarded(run, cx, time, message, true)?;
            } else if self.unread.len() > 0
                && self.uncommitted.0 + self.uncommitted.1 >= self.max_unacked
            {
                cx.is_held_back = true;
            } else if let Some(message) = self.unread.next() {
                if !self.is_repartition() {
                    self.take_message(run, cx, message)?
                } else {
                    self.take_envelope(run, cx, message)?
                }
            } else {
                // An iterator that has run out still has its buffer.
                self.unread = Default::default();
                match self.tap.next() {
                    Ok(item) => self.take_item(run, cx, item)?,
                    Err(flow) if std::mem::replace(&mut self.flow, flow) == flow => break,
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }

    fn take_item(&mut self, run: &Run, cx: &mut Context, item: Item) -> Result<()> {
        self.flow = Flow::Behind;
        match item {
            Ok(Step::Messages(messages)) => {
                (self.unread, self.heard) = (messages.into_iter(), Instant::now());
                self.silence.iter_mut().for_each(Silence::end);
            }
            Ok(Step::Jump(to)) => (self.cursor, self.last) = (to, None),
            Ok(Step::Loss(to, Loss::Trimmed(_), error)) => {
                self.missed.push(error);
                (self.cursor, self.last) = (to, None);
            }
            Ok(Step::Loss(to, loss, error)) => {
                run.report_loss(error);
                // The server with the checkpoint may have gone back too, so that decides.
                if loss.rewinds() && !self.identity.is_empty() {
                    let backend = self.origin.streamer.backend();
                    self.is_rewound = true;
                    return Err(checkpoint::refusal(backend.address(), &self.shard, loss));
                }
                (self.cursor, self.last) = (to, None);
            }
            Err(error) => cx.summary += skip_bad_line(error, &run.application.on_failure)?,
        }
        Ok(())
    }

    fn decode(&self, run: &Run, message: &Message) -> Result<Decoded> {
        let Origin { subscription, nodes, .. } = &*self.origin;
        let place = subscription.streams.iter().position(|stream| stream == message.stream());
        self.scrutiny.check_placement(run, &self.origin, message)?;
        let inlet = &run.program.inlets[&nodes[place.unwrap_or(0)]];
        catching(|| inlet(message)).map_err(|error| match error.kind() {
            ErrorKind::Handler => error.context(format_args!(
                "cannot process message {} of {}",
                message.sequence(),
                self.shard
            )),
            _ => error,
        })
    }

    fn take_message(&mut self, run: &Run, cx: &mut Context, message: Message) -> Result<()> {
        let decoded = match cx.policy.skips(message.shard_id(), message.sequence()) {
            true => Err(Error::new(
                ErrorKind::Handler,
                format!("message {} of {}, as was asked", message.sequence(), self.shard),
            )),
            false => self.decode(run, &message),
        };
        match decoded.and_then(|decoded| self.scrutiny.check_time(run, cx, &message, decoded)) {
            Ok(decoded) => {
                let time = self.time.max(decoded.time.unwrap_or(NO_TIME));
                self.head = Some(Head { time, message, is_buffered: false, decoded });
            }
            Err(error) if error.is_retryable() => return Err(error),
            Err(error) => {
                cx.give_up(Subject::Message(&message), error, 0)?;
                self.pass(message);
            }
        }
        Ok(())
    }

    fn take_forwarded(
        &mut self,
        run: &Run,
        cx: &mut Context,
        time: i64,
        message: Message,
        is_buffered: bool,
    ) -> Result<()> {
        match self.decode(run, &message) {
            Ok(decoded) => self.head = Some(Head { time, message, is_buffered, decoded }),
            Err(error) => {
                let savepoint = cx.settle();
                cx.attempt(Subject::Forwarded(&message), savepoint, |_| Err(error))?;
                self.finish_with(cx, message, is_buffered)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn finish_with(&mut self, cx: &mut Context, message: Message, is_buffered: bool) -> Result<()> {
        match self.reorder_buffer.as_mut().filter(|_| is_buffered) {
            Some(reorder_buffer) => reorder_buffer.finish(cx)?,
            None => self.pass(message),
        }
        Ok(())
    }

    /// Runs the operators on the next record. If they fail, all since `savepoint` is taken back.
    #[inline]
    pub(super) fn deliver(&mut self, cx: &mut Context, savepoint: Savepoint) -> Result<()> {
        let Some(Head { time, message, is_buffered, decoded }) = self.head.take() else {
            return Ok(());
        };
        let is_source = !self.is_repartition();
        let subject =
            if is_source { Subject::Message(&message) } else { Subject::Forwarded(&message) };
        if cx.attempt(subject, savepoint, |cx| (decoded.deliver)(cx, time))? && is_source {
            (self.time, cx.summary.processed) = (time, cx.summary.processed + 1);
        }
        self.finish_with(cx, message, is_buffered)
    }

    fn take_envelope(&mut self, run: &Run, cx: &mut Context, message: Message) -> Result<()> {
        // A backlog may hold a whole lull, which has to be seen before the first sender wakes from it.
        if self.senders.is_any_idle() {
            self.combine_senders(Instant::now());
        }
        match Envelope::open(&message)?.0 {
            Envelope::End => self.has_passed_an_end = true,
            Envelope::Watermark(sender, watermark) => self.senders.hear_task(sender, watermark),
            Envelope::Cohorts(cohorts) => {
                cohorts.into_iter().for_each(|cohort| self.senders.hear_cohort(cohort))
            }
            Envelope::Record(sender, time, ..) | Envelope::Tally(sender, time, ..) => {
                self.has_passed_an_end = false;
                self.senders.hear_record(sender, time);
                match &mut self.reorder_buffer {
                    Some(reorder_buffer) => reorder_buffer.push(cx, time, &message),
                    None => return self.take_forwarded(run, cx, time, message, false),
                }
            }
        }
        self.pass(message);
        Ok(())
    }
}
