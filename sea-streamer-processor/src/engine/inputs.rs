use std::{
    future::poll_fn,
    ops::{Index, IndexMut},
    pin::pin,
    task::Poll,
    time::Duration,
};

use sea_streamer_types::{Capability, Consumer, ConsumerOptions, Event, Mode, Result, Streamer};

use crate::{Guarantee, plan::Plan};

const LARGEST_RECEIVE: usize = 2000;

pub(super) struct Input {
    pub(super) consumer: Consumer,
    server: String,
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
}

impl Inputs {
    pub(super) async fn subscribe(plan: &Plan, options: &ConsumerOptions) -> Result<Self> {
        let options = options.clone().mirror(plan.guarantee == Guarantee::ExactlyOnce);
        let mut inputs = Vec::new();
        for (streamer, subscription) in &plan.inputs {
            let stores_positions = streamer.capabilities().has(Capability::Positions);
            inputs.push(Input {
                consumer: streamer.url_consumer(options.clone()).await?,
                server: streamer.server(),
                is_work_queue: subscription.work_queue && stores_positions
                    || streamer.capabilities().has(Capability::Acknowledgements),
                is_resumable: subscription.mode != Mode::RealTime && stores_positions,
                has_ended: false,
            });
        }
        Ok(Self { inputs, turn: 0 })
    }

    pub(super) fn servers(&self) -> Vec<String> {
        self.inputs.iter().map(|input| input.server.clone()).collect()
    }

    pub(super) fn have_ended(&self) -> bool {
        self.inputs.iter().all(|input| input.has_ended)
    }

    pub(super) fn stop(&self) {
        self.inputs.iter().for_each(|input| input.consumer.stop());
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
                let max = room.min(if input.is_work_queue {
                    work_queue_capacity
                } else {
                    LARGEST_RECEIVE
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

    pub(super) async fn close(self) -> Result<()> {
        let closing: Vec<_> = self.inputs.into_iter().map(|input| input.consumer.close()).collect();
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
