mod acks;
mod claims;
mod discovery;
mod driver;
mod event;
mod fetch;
mod inbox;
mod lanes;
mod options;
mod queue_driver;
mod receive;
mod shard_driver;
mod state;
mod subscribe;
mod tickets;
mod watch;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use driver::{Reply, Request, stopped};
pub use event::Event;
use futures::future::{self, BoxFuture};
pub use options::{AckMode, Balance, ConsumerOptions, subscription};
use state::{ACK_ADVICE, Shared, Tracking};
pub use tickets::Tickets;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::ErrorKind;
use crate::{
    Capabilities, Error, Message, Mode, Position, Result, ShardId, StreamName,
    backend::{Backend, Cursor, Queue, Subscription},
    traits,
};
use std::time::Duration;

/// As good as never, and low enough that no deadline overflows.
const LONGEST_DELAY: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Receives messages from one or more streams, in order for each shard.
///
/// With a group, [`ack`](Self::ack) each message when it is done with, and [`close`](Self::close)
/// the consumer at the end. It is also a [`Stream`](futures::Stream) of messages.
pub struct Consumer {
    shared: Arc<Shared>,
    requests: mpsc::Sender<Request>,
    /// What came of the last commit, once the driver has ended.
    closed: future::Shared<BoxFuture<'static, Result<()>>>,
    /// The inbox wakes one receiver, so those that share the consumer take turns.
    turn: tokio::sync::Mutex<()>,
    backend: Arc<dyn Backend>,
    subscription: Subscription,
    is_mirror: bool,
    /// A source that cannot give again what was read ahead.
    one_way_source: Option<Arc<dyn Queue>>,
    work_queue: Option<Arc<dyn Queue>>,
    _watch: AbortOnDropHandle<()>,
}

/// Acknowledges a consumer's messages from other tasks. Cheap to clone.
#[derive(Clone)]
pub struct Acker(Arc<Shared>);

impl Consumer {
    pub(crate) fn health(&self) -> &crate::Health {
        &self.shared.health
    }

    /// The streams that it reads.
    /// Under `match=` there are none; see [`assignment`](Self::assignment).
    pub fn streams(&self) -> &[StreamName] {
        &self.subscription.streams
    }

    /// Its mode.
    pub fn mode(&self) -> Mode {
        self.subscription.mode
    }

    /// Its group, unless it is a real-time consumer.
    pub fn group(&self) -> Option<&str> {
        (self.mode() != Mode::RealTime).then_some(&self.subscription.group)
    }

    /// What its backend can do; for one, whether positions are stored.
    pub fn capabilities(&self) -> Capabilities {
        self.backend.capabilities()
    }

    /// The shards that it reads now, in order. Empty under `balance=messages` and on stdio.
    pub fn assignment(&self) -> Vec<ShardId> {
        let state = self.shared.lock();
        let mut shards: Vec<_> = state.lanes.iter().map(|lane| lane.shard.clone()).collect();
        shards.sort();
        shards
    }

    /// Marks a message as done with. Any order will do: the stored position moves up to the first
    /// message that is not.
    ///
    /// It has no effect if the shard has moved or seeked since. Nor has it without a group, unless the
    /// backend takes [`Acknowledgements`](crate::Capability::Acknowledgements).
    pub fn ack(&self, message: &Message) {
        self.shared.ack([message]);
    }

    /// [`ack`](Self::ack) for each message.
    pub fn ack_all<'a>(&self, messages: impl IntoIterator<Item = &'a Message>) {
        self.shared.ack(messages);
    }

    /// Gives a work queue's message back, in place of acknowledging it. Any member may get it again once
    /// `delay` has passed, so later messages overtake it. [`Message::deliveries`] counts.
    ///
    /// It does nothing to a message that this member no longer holds.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless `balance=messages`; or the server's, and then
    /// the message may still be held.
    ///
    /// # Cancel safety
    /// Safe: the message is given back, or still held.
    pub async fn hand_back(&self, message: &Message, delay: Duration) -> Result<()> {
        let Some(queue) = &self.work_queue else {
            let problem = "only a work queue takes a message back; add balance=messages";
            return Err(Error::new(ErrorKind::Unsupported, problem));
        };
        if matches!(&self.shared.lock().tracking, Tracking::Claims(it) if it.holds(message.ticket))
        {
            queue
                .hand_back(message.shard_id(), message.sequence(), delay.min(LONGEST_DELAY))
                .await?;
            self.shared.update(|state| {
                if let Tracking::Claims(claims) = &mut state.tracking {
                    claims.release(message.ticket.number);
                }
            });
        }
        Ok(())
    }

    /// A handle that acknowledges while this consumer is busy receiving.
    pub fn acker(&self) -> Acker {
        Acker(self.shared.clone())
    }

    /// Stores what has been acknowledged now, rather than within `commit_interval`. Nothing is
    /// stored in a shard that has moved on; that is a warning.
    ///
    /// # Errors
    /// The server refused, or could not be reached within `close_timeout`.
    ///
    /// # Cancel safety
    /// Safe: the commit may still happen.
    pub async fn commit(&self) -> Result<()> {
        self.request(Request::Commit).await
    }

    /// Moves every shard that this consumer reads. Nothing read ahead is delivered afterwards, and
    /// a group's stored position follows, forwards too.
    ///
    /// Until its first message, a balanced member also moves the shards that it is given later.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported) on stdio and under `balance=messages`; the server's errors.
    ///
    /// # Cancel safety
    /// If cancelled, the seek may still happen.
    pub async fn seek(&self, position: Position) -> Result<()> {
        self.request(|reply| Request::Seek(None, position, reply)).await
    }

    /// [`seek`](Self::seek) for one shard.
    ///
    /// # Errors
    /// As for `seek`, and [`ErrorKind::NotFound`](crate::ErrorKind::NotFound) if this consumer does not read the shard.
    ///
    /// # Cancel safety
    /// As for `seek`.
    pub async fn seek_shard(&self, shard: &ShardId, position: Position) -> Result<()> {
        self.request(|reply| Request::Seek(Some(shard.clone()), position, reply)).await
    }

    /// Goes on in `shard` from a [checkpoint](Cursor::after) of the program's own or, given `None`,
    /// from its first unacknowledged message. It has no effect if the consumer does not read the shard.
    ///
    /// Call it when the shard is [assigned](Event::Assigned), before receiving again. Unlike a seek,
    /// this is checked: receiving returns [`ErrorKind::DataLoss`](crate::ErrorKind::DataLoss) if messages after the checkpoint
    /// have been removed, or if its stream has been replaced or rolled back.
    pub fn resume_at(&self, shard: &ShardId, checkpoint: Option<Cursor>) {
        self.shared.steer(|lanes, inbox| {
            if let Some(lane) = lanes.of(shard) {
                lane.may_mirror = true;
                lane.has_checkpoint |= checkpoint.is_some();
                let to = checkpoint.unwrap_or(lane.position());
                lanes.resume_at(shard, to.mirror(false), inbox);
            }
        });
    }

    /// The place before the first unacknowledged message of `shard`, if the consumer reads it.
    ///
    /// It also passes sequences that have no message, such as Kafka's transaction markers. Under
    /// [`mirror`](ConsumerOptions::mirror), it [tells](Cursor::has_checkpoint) whether the group has
    /// ever had a checkpoint in the shard.
    pub fn position(&self, shard: &ShardId) -> Option<Cursor> {
        let mut state = self.shared.lock();
        let lane = state.lanes.of(shard)?;
        Some(Cursor { has_checkpoint: self.is_mirror && lane.has_checkpoint, ..lane.position() })
    }

    /// Lets a shard that is [being revoked](Event::Revoking) move now. Its unacknowledged messages
    /// go to the next owner.
    pub fn hand_over(&self, shard: &ShardId) {
        if let Some(lane) = self.shared.lock().lanes.of(shard) {
            lane.is_given_up = lane.revoking_event.is_some();
        }
    }

    /// Holds back all messages until [`resume`](Self::resume). Membership goes on.
    pub fn pause(&self) {
        self.shared.lock().paused = true;
    }

    /// Ends every pause, of single shards too.
    pub fn resume(&self) {
        self.shared.lock().paused = false;
        self.shared.steer(|lanes, _| lanes.resume(None));
    }

    /// Holds back one shard's messages while the others flow.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`](crate::ErrorKind::Unsupported) on stdio and under `balance=messages`.
    pub fn pause_shard(&self, shard: &ShardId) -> Result<()> {
        if !self.shared.lock().reads_lanes {
            return Err(self.backend.address().cannot("pause one shard here; use pause()"));
        }
        self.shared.steer(|lanes, inbox| lanes.pause(shard, inbox));
        Ok(())
    }

    /// Ends the pause of one shard.
    pub fn resume_shard(&self, shard: &ShardId) {
        self.shared.steer(|lanes, _| lanes.resume(Some(shard)));
    }

    /// Ends the input early, as at a shutdown: receiving gives `None`, and acknowledging goes on.
    ///
    /// Lines already taken from stdin are delivered first, because nobody could read them again.
    pub fn stop(&self) {
        match &self.one_way_source {
            Some(source) => source.stop(),
            None => self.shared.update(|state| state.is_stopped = true),
        }
    }

    /// Commits what has been acknowledged and leaves the group, within `close_timeout`.
    ///
    /// Dropping a consumer does the same in the background, for as long as the runtime lasts.
    ///
    /// # Errors
    /// The commit failed, so acknowledged messages may be delivered again.
    ///
    /// # Cancel safety
    /// Cancelling is the same as dropping the consumer.
    pub async fn close(self) -> Result<()> {
        traits::Consumer::close(&self).await
    }

    async fn request(&self, request: impl FnOnce(Reply) -> Request) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send(request(reply)).await;
        let failure = |_| Err(self.shared.lock().failure.clone().unwrap_or_else(stopped));
        answer.await.unwrap_or_else(failure)
    }
}

#[async_trait]
impl traits::Consumer for Consumer {
    type Message = Message;

    async fn receive(&self, max: usize) -> Result<Option<Vec<Message>>> {
        // A caller through the trait may read ahead of its work, as a processor does.
        if self.subscription.auto_ack {
            let message = "through the Consumer trait, each message is acknowledged when it is done with; remove ack=auto";
            return Err(Error::config(message));
        }
        let _turn = self.turn.lock().await;
        self.take_batch(max, std::time::Duration::ZERO).await
    }

    fn ack(&self, message: &Message) {
        self.ack(message);
    }

    fn ack_all(&self, messages: &[Message]) {
        self.ack_all(messages);
    }

    async fn commit(&self) -> Result<()> {
        self.commit().await
    }

    fn stop(&self) -> bool {
        self.stop();
        true
    }

    async fn close(&self) -> Result<()> {
        self.shared.closing.cancel();
        self.closed.clone().await?;
        self.shared.lock().inbox.passed_loss().map_or(Ok(()), Err)
    }
}

/// Says that the library acknowledges for the user, who is then not advised to.
pub fn mute_ack_advice(consumer: &Consumer) {
    consumer.shared.lock().has_acked = true;
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.shared.closing.cancel();
        self.shared.reporter.lock().take();
        let state = self.shared.lock();
        if state.has_received && !state.has_acked && !matches!(state.tracking, Tracking::Nothing) {
            let of = self.group().map(|group| format!(" of group {group:?}")).unwrap_or_default();
            tracing::warn!(
                "a consumer{of} closed without acknowledging anything, so its messages will be \
                 delivered again; {ACK_ADVICE}"
            );
        }
    }
}

impl Acker {
    /// See [`Consumer::ack`].
    pub fn ack(&self, message: &Message) {
        self.0.ack([message]);
    }

    /// See [`Consumer::ack_all`].
    pub fn ack_all<'a>(&self, messages: impl IntoIterator<Item = &'a Message>) {
        self.0.ack(messages);
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("server", &self.backend.address().server())
            .field("streams", &self.streams())
            .field("mode", &self.mode())
            .field("group", &self.group())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Acker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acker").finish_non_exhaustive()
    }
}
