//! The ways to receive. Each takes messages from the inbox only in the poll that returns them,
//! which is what makes it cancel-safe.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::Stream;

use super::{
    Consumer, Event,
    state::{State, Taken},
};
use crate::{Message, Result};

impl Consumer {
    /// The next message, or `None` at the end of a finite input.
    ///
    /// # Errors
    /// [`DataLoss`](crate::ErrorKind::DataLoss), and on stdio a line that cannot be read, are
    /// returned once, and the consumer can go on. Other errors are final, and every later call
    /// repeats them. A lost connection is no error: it is logged and retried.
    ///
    /// # Cancel safety
    /// Safe: no message is lost.
    pub async fn next(&mut self) -> Result<Option<Message>> {
        poll_fn(|cx| self.poll_message(cx)).await
    }

    /// From 1 to `max` messages, or `None` at the end of a finite input.
    ///
    /// It waits for a first message however long that takes, and then up to `linger` for more.
    ///
    /// # Errors
    /// As for [`next`](Self::next). The messages before an error are returned first.
    ///
    /// # Cancel safety
    /// Safe: no message is lost.
    pub async fn next_batch(
        &mut self,
        max: usize,
        linger: Duration,
    ) -> Result<Option<Vec<Message>>> {
        self.take_batch(max, linger).await
    }

    pub(super) async fn take_batch(
        &self,
        max: usize,
        linger: Duration,
    ) -> Result<Option<Vec<Message>>> {
        Ok(match self.take_event(max.max(1), linger, false).await? {
            Some(Event::Messages(messages)) => Some(messages),
            _ => None,
        })
    }

    /// Like [`next_batch`](Self::next_batch), but also tells when shards come and go. With a
    /// `max` of 0 it waits for only that, even after the input has ended.
    ///
    /// # Errors
    /// As for [`next`](Self::next).
    ///
    /// # Cancel safety
    /// Safe: no message or event is lost.
    pub async fn next_event(&mut self, max: usize, linger: Duration) -> Result<Option<Event>> {
        self.take_event(max, linger, true).await
    }

    async fn take_event(
        &self,
        max: usize,
        linger: Duration,
        events: bool,
    ) -> Result<Option<Event>> {
        if !linger.is_zero() {
            let is_complete = |state: &mut State| state.is_batch_complete(max).then_some(());
            let complete =
                poll_fn(|cx| self.poll_when_ready(cx, max, events, |s| Some(is_complete(s))));
            if complete.await.is_none() {
                let filled = poll_fn(|cx| self.poll_when_ready(cx, max, events, is_complete));
                _ = tokio::time::timeout(linger, filled).await;
            }
        }
        let mut batch = Vec::new();
        let mut take = |state: &mut State| {
            let expected = max.min(state.inbox.messages());
            Some(state.take(max, |run, count| {
                if batch.is_empty() && count == run.len() && count == expected {
                    // This keeps the run's allocation, and copies nothing.
                    batch = std::mem::take(run).collect();
                } else {
                    batch.reserve(expected.saturating_sub(batch.len()));
                    batch.extend(run.take(count));
                }
            }))
        };
        let taken = poll_fn(|cx| self.poll_when_ready(cx, max, events, &mut take)).await?;
        Ok(match taken {
            Taken::Messages => Some(Event::Messages(batch)),
            Taken::Event(event) => Some(event),
            Taken::End => None,
        })
    }

    fn poll_message(&self, cx: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        let mut message = None;
        let take = |state: &mut State| Some(state.take(1, |run, _| message = run.next()));
        ready!(self.poll_when_ready(cx, 1, false, take))?;
        Poll::Ready(Ok(message))
    }

    /// Runs `then` whenever there is something to take, until it returns something.
    fn poll_when_ready<T>(
        &self,
        cx: &mut Context<'_>,
        max: usize,
        events: bool,
        then: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<T> {
        // A full inbox must not keep the task that renews our leases from running.
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        let mut state = self.shared.lock();
        let was_full = !state.has_room();
        if max > 0 {
            state.ask();
        }
        let result = if state.is_ready(max, events) { then(&mut state) } else { None };
        if result.is_none() {
            state.waker = Some(cx.waker().clone());
        }
        state.asked_for = if result.is_none() { max } else { 0 };
        let wake_reader = was_full && state.has_room() || result.is_none();
        drop(state);
        if wake_reader {
            self.shared.steering.demand.notify_one();
        }
        result.map_or(Poll::Pending, |result| {
            budget.made_progress();
            Poll::Ready(result)
        })
    }
}

impl Stream for Consumer {
    type Item = Result<Message>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_message(cx).map(Result::transpose)
    }
}
