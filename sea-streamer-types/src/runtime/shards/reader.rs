//! The loop that reads shards ahead of their use, and what it makes of a backend's answers.

use tokio::sync::Notify;

use crate::{
    Error, Health, Loss, Message, Result, ShardId,
    backend::{Cursor, Fetched, Reader, Want},
    runtime::retry::Backoff,
};

/// How those who use a buffer wake the loop that fills it.
#[derive(Debug, Default)]
pub struct Steering {
    /// There may be room, or a new shard to read.
    pub demand: Notify,
    /// A read that is under way asks for the wrong things.
    pub redirect: Notify,
}

impl Steering {
    /// Call it when other shards are wanted, or from another place.
    pub fn steer(&self) {
        self.redirect.notify_waiters();
        self.demand.notify_one();
    }
}

/// Where messages wait until they are taken: a consumer's inbox, or a queue for each of a stage's tasks.
pub trait Buffer: Send {
    /// Names one stretch of reading a shard, so that an answer for an earlier one is not taken in.
    type Id: Send + Sync;

    /// What there is room for. With nothing, it is asked again on [demand](Steering::demand).
    fn wants(&mut self) -> impl Future<Output = Result<(Vec<Self::Id>, Vec<Want>)>> + Send;

    /// Takes in the answer. After an error, none of it has been.
    fn accept(
        &mut self,
        ids: &[Self::Id],
        wants: &[Want],
        read: Vec<Fetched>,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// Fills the buffer until an error that is not retryable, and returns that.
pub async fn read_ahead(
    mut reader: Box<dyn Reader>,
    mut buffer: impl Buffer,
    steering: &Steering,
    health: &Health,
) -> Error {
    let mut backoff = Backoff::new("reading").reporting_to(health);
    loop {
        match read_once(&mut *reader, &mut buffer, steering).await {
            Ok(true) => backoff.succeeded(),
            Ok(false) => {}
            Err(error) if error.is_retryable() => backoff.pause_after(&error).await,
            Err(error) => return error,
        }
    }
}

/// Returns whether the server has answered.
async fn read_once(
    reader: &mut dyn Reader,
    buffer: &mut impl Buffer,
    steering: &Steering,
) -> Result<bool> {
    let redirected = steering.redirect.notified();
    let (ids, wants) = buffer.wants().await?;
    if wants.is_empty() {
        steering.demand.notified().await;
        return Ok(false);
    }
    let read = tokio::select! {
        biased;
        () = redirected => return Ok(false),
        read = reader.read(&wants) => read?,
    };
    buffer.accept(&ids, &wants, read).await?;
    tokio::task::consume_budget().await;
    Ok(true)
}

/// The next thing in a shard, for whoever takes from the buffer.
#[derive(Debug)]
pub enum Step {
    /// There is at least one.
    Messages(Vec<Message>),
    /// The position moves here, past no message.
    Jump(Cursor),
    /// Messages are gone, and the position moves here.
    Loss(Cursor, Loss, Error),
}

/// The place among the wants of the shard that this is about.
pub fn place_of(fetched: &Fetched) -> usize {
    let (Fetched::Messages(place, _) | Fetched::Skipped(place, _) | Fetched::Lost(place, ..)) =
        fetched;
    *place
}

/// Moves `at` past what has been fetched, but not beyond `until`, and returns the steps there.
pub fn advance(
    shard: &ShardId,
    at: &mut Cursor,
    until: Option<Cursor>,
    fetched: Fetched,
) -> impl Iterator<Item = Step> + use<> {
    let is_wanted = |sequence| until.is_none_or(|until| sequence < until.next);
    let (step, skipped_to) = match fetched {
        _ if !is_wanted(at.next) => (None, None),
        Fetched::Messages(_, mut messages) => {
            let wanted = messages.partition_point(|message| is_wanted(message.sequence()));
            let overshot = until.filter(|_| wanted < messages.len());
            messages.truncate(wanted);
            *at = at.past_all(&messages);
            ((wanted > 0).then_some(Step::Messages(messages)), overshot)
        }
        // Going back would repeat messages in silence.
        Fetched::Skipped(_, to) if to.next < at.next => (None, None),
        Fetched::Skipped(_, to) => (None, until.filter(|until| until.next < to.next).or(Some(to))),
        Fetched::Lost(_, to, error) => {
            let guess = if to.next < at.next { Loss::RolledBack } else { Loss::Trimmed(None) };
            *at = to;
            match error.loss() {
                Some((_, loss)) => (Some(Step::Loss(to, loss, error)), None),
                None => (Some(Step::Loss(to, guess, error.with_loss(shard, guess))), None),
            }
        }
    };
    // An end that comes without a count must not cost the cursor its own, which tells a harmless trim.
    let counted = |to: Cursor| Cursor {
        ordinal: to.ordinal.or(at.ordinal.filter(|_| to.next == at.next)),
        ..to
    };
    let jump = skipped_to.map(|to| at.skip_to(counted(to))).filter(|to| !to.is_identical(*at));
    *at = jump.unwrap_or(*at);
    step.into_iter().chain(jump.map(Step::Jump))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;
    use crate::{ErrorKind, Timestamp};

    fn cursor(sequence: u64) -> Cursor {
        Cursor::new(sequence.into(), None)
    }

    proptest! {
        /// A shard with gaps is read in pieces, with some stale reports of a gap among them.
        #[test]
        fn each_message_before_the_end_comes_once_and_the_steps_lead_to_the_cursor(
            pieces in vec((vec(0..3u64, 0..4), option::of(-3..3i64)), 0..10),
            until in option::of(0..40u64),
        ) {
            let (shard, mut at, mut taken_to) = (ShardId::new("s", 0), cursor(0), cursor(0));
            let (mut end, mut written, mut read) = (0u64, Vec::new(), Vec::new());
            for (gaps, skip) in pieces {
                let messages = gaps.iter().map(|gap| {
                    end += gap + 1;
                    written.push(end - 1);
                    Message::new(shard.clone(), (end - 1).into(), Timestamp::from_millis(0), "".into())
                });
                let messages = Fetched::Messages(0, messages.collect());
                let skipped = skip.map(|skip| end.saturating_add_signed(skip));
                end = end.max(skipped.unwrap_or(0));
                let answers = [messages].into_iter().chain(skipped.map(|to| Fetched::Skipped(0, cursor(to))));
                for step in answers.flat_map(|fetched| advance(&shard, &mut at, until.map(cursor), fetched)) {
                    match step {
                        Step::Messages(messages) => {
                            taken_to = taken_to.past_all(&messages);
                            read.extend(messages.iter().filter_map(|message| message.sequence().as_u64()));
                        }
                        Step::Jump(to) => taken_to = to,
                        Step::Loss(..) => prop_assert!(false, "nothing was lost"),
                    }
                }
                prop_assert_eq!(at.next, end.min(until.unwrap_or(end)).into());
                prop_assert!(taken_to.is_identical(at));
            }
            written.retain(|&sequence| until.is_none_or(|until| sequence < until));
            prop_assert_eq!(read, written);
        }
    }

    #[test]
    fn a_cursor_keeps_its_count_at_an_end_that_has_none() {
        let (shard, mut at) = (ShardId::new("s", 0), Cursor::new(0.into(), Some(0)));
        let message = |sequence: u64| {
            Message::new(shard.clone(), sequence.into(), Timestamp::from_millis(0), "".into())
        };
        let fetched = Fetched::Messages(0, (0..3).map(message).collect());
        assert_eq!(advance(&shard, &mut at, Some(cursor(2)), fetched).count(), 1);
        assert_eq!((at.next, at.ordinal), (2.into(), Some(2)));
    }

    #[test]
    fn a_loss_that_the_backend_does_not_explain_is_told_by_its_direction() {
        for (to, expected) in [(9, Loss::Trimmed(None)), (2, Loss::RolledBack)] {
            let (shard, mut at) = (ShardId::new("s", 0), cursor(5));
            let lost = Fetched::Lost(0, cursor(to), Error::new(ErrorKind::DataLoss, "gone"));
            let steps: Vec<_> = advance(&shard, &mut at, None, lost).collect();
            let [Step::Loss(_, loss, error)] = &steps[..] else { panic!("{steps:?}") };
            assert_eq!((*loss, error.loss(), at), (expected, Some((&shard, expected)), cursor(to)));
        }
    }
}
