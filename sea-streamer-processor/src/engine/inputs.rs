use std::{
    collections::VecDeque,
    future::poll_fn,
    ops::{Index, IndexMut},
    pin::pin,
    task::Poll,
    time::Duration,
};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Capability, Consumer, ConsumerOptions, Event, Message, Mode, Result, Streamer, Until,
    backend::Subscription, internal::mute_ack_advice,
};

use crate::{Guarantee, plan::Plan, policy::time_until_due};

const LARGEST_RECEIVE: usize = 2000;
/// From a retry stream, where they may have long to wait.
const LARGEST_RETRY_RECEIVE: usize = 100;
/// The clock may be set forward during a wait.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

pub(super) struct Input {
    pub(super) consumer: Consumer,
    is_retry: bool,
    /// A retry stream's messages that have been received. It is not read while there are any.
    pub(super) not_due: VecDeque<Message>,
    /// Whether to take only what can be begun: from a work queue, or a source of the user's.
    is_work_queue: bool,
    /// Whether what is left unacknowledged comes again.
    pub(super) is_resumable: bool,
    pub(super) has_ended: bool,
}

pub(super) struct Inputs {
    inputs: Vec<Input>,
    /// Who is asked first, so that a busy input starves no other.
    turn: usize,
    /// How many inputs, from the first, are retry streams that are read only while the others last.
    followers: usize,
}

impl Input {
    fn new(consumer: Consumer, streamer: &SeaStreamer, subscription: &Subscription) -> Self {
        mute_ack_advice(&consumer);
        let stores_positions = streamer.capabilities().has(Capability::Positions);
        Self {
            consumer,
            is_retry: false,
            not_due: VecDeque::new(),
            is_work_queue: subscription.work_queue && stores_positions
                || streamer.capabilities().has(Capability::Acknowledgements),
            is_resumable: subscription.mode != Mode::RealTime && stores_positions,
            has_ended: false,
        }
    }
}

impl Inputs {
    /// With `is_for_retries`, only the retry streams are read, to their ends.
    pub(super) async fn subscribe(
        plan: &Plan,
        options: &ConsumerOptions,
        is_for_retries: bool,
    ) -> Result<Self> {
        let is_mirror = plan.guarantee == Guarantee::ExactlyOnce;
        let mut inputs = Vec::new();
        for (streamer, subscription) in plan.retry_inputs() {
            let options = subscription.options().mirror(is_mirror);
            let options = if is_for_retries { options.until(Until::End) } else { options };
            let consumer = streamer.consumer(&[&subscription.streams[0]], options).await?;
            inputs.push(Input { is_retry: true, ..Input::new(consumer, streamer, subscription) });
        }
        for (streamer, subscription) in plan.own_inputs().iter().filter(|_| !is_for_retries) {
            let consumer = streamer.url_consumer(options.clone().mirror(is_mirror)).await?;
            inputs.push(Input::new(consumer, streamer, subscription));
        }
        let followers = if is_for_retries { 0 } else { plan.retry_inputs().len() };
        Ok(Self { inputs, turn: 0, followers })
    }

    pub(super) fn have_ended(&self) -> bool {
        self.inputs[self.followers..]
            .iter()
            .all(|input| input.has_ended && input.not_due.is_empty())
    }

    /// Up to `room` retries that are due, with their input; or else how long it is until one is.
    pub(super) fn take_due(
        &mut self,
        room: usize,
    ) -> Result<(usize, Vec<Message>), Option<Duration>> {
        let (mut least, has_room) = (None, room > 0 && !self.have_ended());
        for (index, input) in self.inputs.iter_mut().enumerate().filter(|_| has_room) {
            let is_due = |message: &&Message| time_until_due(message).is_zero();
            let due = input.not_due.iter().take(room).take_while(is_due).count();
            if due > 0 {
                return Ok((index, input.not_due.drain(..due).collect()));
            }
            let wait = input.not_due.front().map(|next| time_until_due(next).min(LONGEST_SLEEP));
            least = least.into_iter().chain(wait).min();
        }
        Err(least)
    }

    pub(super) fn stop(&mut self) {
        for input in &mut self.inputs {
            input.consumer.stop();
            input.not_due.clear();
        }
    }

    pub(super) fn abandon(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.has_ended = true);
    }

    /// The next event of any input, with up to `room` messages, or `work_queue_capacity` from a work queue.
    /// Cancel-safe, because each consumer's own receive is.
    pub(super) async fn next_event(
        &mut self,
        room: usize,
        work_queue_capacity: usize,
    ) -> (usize, Result<Option<Event>>) {
        self.turn = (self.turn + 1) % self.inputs.len();
        poll_fn(|cx| {
            for index in (self.turn..self.inputs.len()).chain(0..self.turn) {
                let input = &mut self.inputs[index];
                let max = room.min(match input {
                    Input { is_work_queue: true, .. } => work_queue_capacity,
                    Input { is_retry: true, not_due, .. } if !not_due.is_empty() => 0,
                    Input { is_retry: true, .. } => LARGEST_RETRY_RECEIVE,
                    _ => LARGEST_RECEIVE,
                });
                // Even with no room, or at the end, a shard may have to be handed over.
                let max = if input.has_ended { 0 } else { max };
                if let Poll::Ready(event) =
                    pin!(input.consumer.next_event(max, Duration::ZERO)).poll(cx)
                {
                    return Poll::Ready((index, event));
                }
            }
            Poll::Pending
        })
        .await
    }

    pub(super) async fn close(&mut self) -> Result<()> {
        self.followers = 0;
        let closing: Vec<_> = self.inputs.drain(..).map(|input| input.consumer.close()).collect();
        let closed = futures::future::join_all(closing).await;
        let errors = closed.iter().filter_map(|closed| closed.as_ref().err());
        errors.filter(|error| error.loss().is_some()).for_each(crate::meters::log_loss);
        closed.into_iter().collect()
    }
}

impl Index<usize> for Inputs {
    type Output = Input;

    fn index(&self, index: usize) -> &Input {
        &self.inputs[index]
    }
}

impl IndexMut<usize> for Inputs {
    fn index_mut(&mut self, index: usize) -> &mut Input {
        &mut self.inputs[index]
    }
}
