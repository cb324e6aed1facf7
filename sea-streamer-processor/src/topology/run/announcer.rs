//! Tells the next stages where all of a stage's tasks on this instance stand, in one message to each shard.
//!
//! A task posts a watermark once the records before it are committed. The message is written in the name
//! of every task that it speaks for, so an instance that has lost one cannot speak for it.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use sea_streamer_types::{
    Result, StreamName,
    internal::{Session, SharedClaim},
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};

use crate::topology::{
    envelope::Envelope,
    senders::{Activity, Cohort, Standing, Watermark, cohorts_of},
};

/// Each announcement is a message to every shard of every repartitioning, and a commit for its reader.
pub(super) const ANNOUNCE_EVERY: Duration = Duration::from_millis(200);
const ANNOUNCE_EVERY_PER_SHARD: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Announcer {
    board: Mutex<Board>,
    posted: Notify,
    /// How many seats are not leaving. When there are none, nothing is gained by waiting.
    staying: watch::Sender<usize>,
}

#[derive(Default)]
struct Board {
    /// By a number that is never used again, because a task may be opened anew during an announcement.
    posts: BTreeMap<u64, Post>,
    last_id: u64,
    /// `None` if the readers may have come to believe something else.
    announced: Option<Vec<Cohort>>,
}

struct Post {
    task: u32,
    claim: SharedClaim,
    watermark: Watermark,
    standing: Standing,
    wake: Arc<Notify>,
    /// Set when it is taken off the board: it has left, or could not be announced.
    outcome: Arc<Mutex<Option<Result<()>>>>,
}

/// A task's place with the announcer, from before the task is opened.
pub(super) struct Seat<'a> {
    announcer: &'a Announcer,
    id: u64,
    task: u32,
    standing: Standing,
    wake: Arc<Notify>,
    outcome: Arc<Mutex<Option<Result<()>>>>,
}

impl Announcer {
    /// `wake` is notified when [`Seat::check`] has something to say.
    pub(super) fn seat(&self, task: u32, wake: Arc<Notify>) -> Seat<'_> {
        let mut board = self.board.lock();
        board.last_id += 1;
        self.staying.send_modify(|staying| *staying += 1);
        let (id, outcome) = (board.last_id, Arc::default());
        Seat { announcer: self, id, task, standing: Standing::Running, wake, outcome }
    }

    /// `streams` are the repartitionings, each with its number of shards.
    pub(super) async fn serve(
        &self,
        session: &Session,
        streams: &[(StreamName, u32)],
    ) -> Infallible {
        let shards = streams.iter().map(|(_, shards)| shards).sum::<u32>();
        let pause = ANNOUNCE_EVERY.max(ANNOUNCE_EVERY_PER_SHARD * shards);
        let (mut staying, mut due) = (self.staying.subscribe(), Instant::now());
        loop {
            self.posted.notified().await;
            _ = timeout_at(due, staying.wait_for(|staying| *staying == 0)).await;
            self.announce(session, streams).await;
            due = Instant::now() + pause;
        }
    }

    async fn announce(&self, session: &Session, streams: &[(StreamName, u32)]) {
        let Some(Round { cohorts, ids, claims }) = self.board.lock().next_round() else { return };
        let sent = async {
            let record = Envelope::Cohorts(cohorts).record(0)?;
            let to_each = |(stream, shards): &(StreamName, u32)| {
                let (stream, record) = (stream.clone(), record.clone());
                (0..*shards).map(move |shard| (stream.clone(), record.clone().with_shard(shard)))
            };
            session.send_jointly(&claims, streams.iter().flat_map(to_each).collect()).await
        };
        let Err(error) = sent.await else {
            let left = ids.into_iter().filter(|(_, is_leaving)| *is_leaving);
            return left.for_each(|(id, _)| self.board.lock().dismiss(id, Ok(())));
        };
        if !error.is_retryable() {
            // One task that has been lost must not fail the others, so each claim is tried by itself.
            join_all(claims.chunks(1).map(|claim| session.send_jointly(claim, Vec::new()))).await;
        }
        let concerns_all = claims.iter().all(|claim| claim.check().is_ok());
        let mut board = self.board.lock();
        for ((id, _), claim) in ids.into_iter().zip(claims) {
            if let Some(error) = claim.check().err().or(concerns_all.then(|| error.clone())) {
                board.dismiss(id, Err(error));
            }
        }
        board.announced = None;
        self.posted.notify_one();
    }
}

struct Round {
    cohorts: Vec<Cohort>,
    /// Each with whether it is announced as leaving.
    ids: Vec<(u64, bool)>,
    claims: Vec<SharedClaim>,
}

impl Board {
    /// `None` if there is no news.
    fn next_round(&mut self) -> Option<Round> {
        let cohorts =
            cohorts_of(self.posts.values().map(|post| (post.task, post.watermark, post.standing)));
        if cohorts.is_empty() || self.announced.replace(cohorts.clone()).as_ref() == Some(&cohorts)
        {
            return None;
        }
        let each = |(id, post): (&u64, &Post)| {
            ((*id, post.standing != Standing::Running), post.claim.clone())
        };
        let (ids, claims) = self.posts.iter().map(each).unzip();
        Some(Round { cohorts, ids, claims })
    }

    fn dismiss(&mut self, id: u64, outcome: Result<()>) {
        if let Some(post) = self.posts.remove(&id) {
            *post.outcome.lock() = Some(outcome);
            post.wake.notify_one();
        }
    }
}

impl Seat<'_> {
    /// Call it before records are committed. Readers take a record for its sender's waking up, and have
    /// to be told again when it is idle.
    pub(super) fn will_send(&self) {
        let board = &mut *self.announcer.board.lock();
        if let Some(Post { watermark, .. }) = board.posts.get_mut(&self.id)
            && watermark.activity == Activity::Idle
        {
            (watermark.activity, board.announced) = (Activity::CaughtUp, None);
            self.announcer.posted.notify_one();
        }
    }

    /// Call it when all that the task has written is committed.
    pub(super) fn post(&self, claim: &SharedClaim, watermark: Watermark) {
        let mut board = self.announcer.board.lock();
        if self.outcome.lock().is_some() {
            return;
        }
        let Self { task, standing, .. } = *self;
        let is_leaving = standing != Standing::Running;
        let (claim, wake, outcome) = (claim.clone(), self.wake.clone(), self.outcome.clone());
        let post = Post { task, claim, watermark, standing, wake, outcome };
        match board.posts.insert(self.id, post).map(|earlier| earlier.watermark) {
            Some(earlier) if earlier == watermark && !is_leaving => return,
            Some(earlier) if earlier.activity != Activity::Idle && !is_leaving => {}
            _ => board.announced = None,
        }
        self.announcer.posted.notify_one();
    }

    /// Posts the task's last watermark, and waits until it has been announced.
    pub(super) async fn leave(
        mut self,
        claim: &SharedClaim,
        watermark: Watermark,
        standing: Standing,
    ) -> Result<()> {
        self.standing = standing;
        self.post(claim, watermark);
        self.announcer.staying.send_modify(|staying| *staying -= 1);
        while self.outcome.lock().is_none() {
            self.wake.notified().await;
        }
        self.check()
    }

    /// After an error the task is no longer spoken for, and has to be opened again.
    pub(super) fn check(&self) -> Result<()> {
        self.outcome.lock().clone().unwrap_or(Ok(()))
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        if self.announcer.board.lock().posts.remove(&self.id).is_some() {
            self.announcer.posted.notify_one();
        }
        if self.standing == Standing::Running {
            self.announcer.staying.send_modify(|staying| *staying -= 1);
        }
    }
}
