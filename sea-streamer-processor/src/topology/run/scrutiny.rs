//! Notices messages whose key or time would make results wrong.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use sea_streamer_types::{Error, ErrorKind, Message, Result, Timestamp, shard_for_key};

use super::{Run, layout::Origin};
use crate::{
    checkpoint,
    topology::{context::Context, event::millis, program::Decoded},
};

/// No mistake about time zones puts a message further ahead of the clock than this.
const SUSPICIOUSLY_AHEAD: Duration = Duration::from_secs(86_400);

/// That of one input.
pub(super) struct Scrutiny {
    has_keyed_state: bool,
    has_warned_of_time: bool,
}

impl Scrutiny {
    pub(super) fn new(has_keyed_state: bool) -> Self {
        Self { has_keyed_state, has_warned_of_time: false }
    }

    /// A producer may go on for a while as if the stream had its old number of shards.
    #[inline]
    pub(super) fn check_placement(
        &self,
        run: &Run,
        origin: &Origin,
        message: &Message,
    ) -> Result<()> {
        let Origin { shards, grown_to, .. } = *origin;
        let Some(key) = message.key().filter(|_| self.has_keyed_state || grown_to.is_some()) else {
            return Ok(());
        };
        let home = shard_for_key(key, shards);
        if home == message.shard() {
            if grown_to.is_some_and(|shards| shard_for_key(key, shards) != home) {
                run.has_met_old_placement.store(true, Relaxed);
            }
            return Ok(());
        }
        let is_first = !run.has_met_other_placement.load(Relaxed)
            && !run.has_met_other_placement.swap(true, Relaxed);
        if !self.has_keyed_state {
            return Ok(());
        } else if !run.manifest.has_grown && !run.precedes_split {
            if is_first {
                tracing::warn!(
                    "message {} of {} has a key whose usual shard is {home}. State is kept for each shard, so results \
                     are right only if a key always has the same one; otherwise call repartition() first",
                    message.sequence(),
                    message.shard_id()
                );
            }
            return Ok(());
        }
        let problem = format!(
            "message {} of {} has a key whose state is in shard {home}, as if its producer had missed that the \
             stream has grown; with dead_letter=, `sea-streamer redrive` sends it there",
            message.sequence(),
            message.shard_id()
        );
        Err(Error::new(ErrorKind::InvalidData, problem))
    }

    /// Event time never goes back, so one message from the far future would close windows for good.
    #[inline]
    pub(super) fn check_time(
        &mut self,
        run: &Run,
        cx: &Context,
        message: &Message,
        decoded: Decoded,
    ) -> Result<Decoded> {
        let limit = run.application.max_ahead;
        let latest = cx.wall_clock.saturating_add(millis(limit.unwrap_or(SUSPICIOUSLY_AHEAD)));
        let Some(time) = decoded.time.filter(|&time| time > latest) else { return Ok(decoded) };
        // The context has the clock as of the start of this turn, and the message may be newer.
        if time - latest <= Timestamp::now().as_millis() - cx.wall_clock {
            return Ok(decoded);
        }
        let dated = || {
            let (sequence, time) = (message.sequence(), Timestamp::from_millis(time));
            format!("message {sequence} of {} is dated {time}", message.shard_id())
        };
        if let Some(limit) = limit {
            let problem =
                format!("{}, which is more than max_ahead={limit:?} ahead of the clock", dated());
            return Err(Error::new(ErrorKind::InvalidData, problem).with_stream(message.stream()));
        }
        if run.program.uses_time() && !std::mem::replace(&mut self.has_warned_of_time, true) {
            tracing::warn!(
                "{}, far ahead of the clock, so the messages behind it will be late. If that is a \
                 mistake, set max_ahead=1h and a failure policy, and {}",
                dated(),
                checkpoint::RESET_ADVICE
            );
        }
        Ok(decoded)
    }
}
