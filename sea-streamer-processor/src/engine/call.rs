//! One job's call of the handler, and the calls that follow it in a streak.

use std::{future::poll_fn, pin::pin};

use parking_lot::Mutex;
use sea_streamer_types::{Message, Result};
use tokio::time::Instant;

use crate::{
    meters::Meters,
    window::{Done, JobId, Streak},
    worker::Worker,
};

/// A job, when its last call began, and what came of that.
pub(super) type Worked = (JobId, Instant, Result<Done>);

pub(super) struct Calls<'a, W> {
    pub(super) worker: &'a W,
    pub(super) meters: Meters,
    /// A streak is here by the end of its future's first poll, so that no result waits for a later call.
    pub(super) ended: Mutex<Option<Streak>>,
}

impl<W: Worker> Calls<'_, W> {
    /// Goes on through the streak until a call waits or fails, or it is `slice_end`. That call is the job's.
    pub(super) async fn make(
        &self,
        input: usize,
        (job, mut messages, mut streak): (JobId, Vec<Message>, Option<Streak>),
        (mut now, slice_end): (Instant, Instant),
    ) -> Worked {
        let end = |streak: &mut Option<Streak>| {
            if streak.is_some() {
                *self.ended.lock() = streak.take();
            }
        };
        loop {
            let mut call = pin!(self.worker.work(input, messages, now));
            let (began, mut result) = poll_fn(|cx| {
                let poll = call.as_mut().poll(cx);
                if poll.is_pending() {
                    end(&mut streak);
                }
                poll
            })
            .await;
            if let (Some(streak), Ok(done)) = (&mut streak, &mut result)
                && streak.may_go_on()
            {
                now = Instant::now();
                if now < slice_end {
                    self.meters.handler_time.record(now - began);
                    messages = streak.go_on(done);
                    continue;
                }
            }
            end(&mut streak);
            return (job, began, result);
        }
    }
}
