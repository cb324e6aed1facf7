//! A running topology's failure policy, and the search for a record that a server refuses.

use std::{collections::HashMap, sync::Arc};

use sea_streamer_types::{Error, Record, Result, Sequence, ShardId, StreamName, backend::Backend};

use super::cause::Cause;
use crate::{
    OnFailure, Summary,
    letter::{self, Origin},
};

/// From here on, a commit's size alone limits it again.
const MOST_ATTEMPTS_PER_COMMIT: usize = 1 << 16;
/// The record itself, its dead letter, and that without its date and without its payload.
const MOST_REFUSALS: usize = 4;

pub(super) struct Policy {
    pub(super) on_failure: OnFailure,
    /// The messages that an operator has asked to step over.
    pub(super) skips: Vec<(ShardId, Sequence)>,
    /// For each stream that is read: its server, and whether that keeps its messages.
    pub(super) servers: HashMap<StreamName, (String, bool)>,
    /// The repartitionings whose records must not be sent again.
    pub(super) unrepeatable: Vec<StreamName>,
    /// By node, the backends that are written.
    pub(super) outputs: Vec<Option<(Arc<dyn Backend>, StreamName)>>,
    pub(super) dead_letters: Option<Arc<dyn Backend>>,
    pub(super) state: Option<Arc<dyn Backend>>,
}

impl Default for Policy {
    fn default() -> Self {
        let (skips, servers, outputs) = Default::default();
        Self {
            on_failure: OnFailure::Stop,
            skips,
            servers,
            unrepeatable: Vec::new(),
            outputs,
            dead_letters: None,
            state: None,
        }
    }
}

impl Policy {
    pub(super) fn skips(&self, shard: &ShardId, sequence: Sequence) -> bool {
        self.skips.iter().any(|skipped| skipped.1 == sequence && skipped.0 == *shard)
    }

    pub(super) fn is_skipped(&self, cause: Option<&Cause>) -> bool {
        matches!(cause, Some(Cause::Message(shard, sequence)) if self.skips(shard, *sequence))
    }

    /// Whether the message can still be had where it came from.
    pub(super) fn is_kept(&self, cause: Option<&Cause>) -> bool {
        let Some(Cause::Message(shard, _)) = cause else { return false };
        self.servers.get(shard.stream()).is_some_and(|(_, is_kept)| *is_kept)
    }

    /// Counts a failure, and returns its dead letter if there is to be one. `letter` gets the origin, and
    /// the result is made plainer for each of its `refusals`.
    pub(super) fn give_up(
        &self,
        cause: Option<Cause>,
        error: Error,
        refusals: usize,
        summary: &mut Summary,
        letter: impl FnOnce(&dyn Fn(Record) -> Record) -> Record,
    ) -> Result<Option<Record>> {
        if self.on_failure == OnFailure::Skip || self.is_skipped(cause.as_ref()) {
            skip(&error, summary);
            return Ok(None);
        }
        let Some(backend) = &self.dead_letters else { return Err(error) };
        let is_kept = self.is_kept(cause.as_ref());
        let origin = match cause {
            Some(Cause::Message(shard, sequence)) => {
                let server = self.servers.get(shard.stream()).map(|(server, _)| server.clone());
                Some(Origin { server: server.unwrap_or_default(), shard, sequence })
            }
            _ => None,
        };
        let letter = letter(&|original| letter::write(original, origin.as_ref(), 1, &error));
        let unfit = "it cannot be a dead letter";
        let letter = (0..refusals).try_fold(letter, |letter, _| letter::plainer(letter, is_kept));
        let letter = letter.ok_or_else(|| error.clone().context(unfit))?;
        let letter = letter::fit(letter, &**backend, is_kept)
            .map_err(|why| why.context(format_args!("{error:#}, and {unfit}")))?;
        tracing::warn!("this goes to the dead-letter stream: {error:#}");
        summary.dead_lettered += 1;
        Ok(Some(letter))
    }
}

pub(super) fn skip(error: &Error, summary: &mut Summary) {
    tracing::warn!("this is skipped: {error:#}");
    summary.skipped += 1;
}

/// A server refuses a commit as a whole. So the task goes back to its checkpoint and commits less at a
/// time, until a refused commit has only one attempt in it. That one then fails when it is made again.
#[derive(Clone, Default)]
pub(super) struct Search {
    /// How many attempts a commit may have.
    pub(super) limit: Option<usize>,
    pub(super) culprit: Option<Culprit>,
}

#[derive(Clone)]
pub(super) struct Culprit {
    pub(super) identity: u64,
    pub(super) error: Error,
    pub(super) refusals: usize,
}

/// The attempts in one commit.
#[derive(Clone, Copy, Default)]
pub(super) struct Attempts {
    pub(super) count: usize,
    /// Known only during a search.
    pub(super) last: Option<u64>,
    pub(super) has_culprit: bool,
}

/// A batch that is about to be committed.
pub(super) struct Trial {
    search: Search,
    attempts: Attempts,
}

impl Search {
    /// Goes on as if the batch had been committed.
    pub(super) fn try_out(&mut self, attempts: Attempts) -> Trial {
        let trial = Trial { search: self.clone(), attempts };
        let wider = self.limit.map(|limit| limit.max(2 * attempts.count));
        self.limit = wider.filter(|limit| *limit <= MOST_ATTEMPTS_PER_COMMIT);
        // A later timer with the same key is not to blame.
        self.culprit.take_if(|_| attempts.has_culprit);
        trial
    }
}

impl Trial {
    /// That of a batch whose bad attempt is known.
    pub(super) fn blaming(identity: u64) -> Self {
        Self {
            search: Search::default(),
            attempts: Attempts { count: 1, last: Some(identity), has_culprit: false },
        }
    }

    /// The search after a refusal, or that error if no attempt can be to blame.
    pub(super) fn narrow(self, error: Error) -> Result<Search> {
        let Self { attempts, search: Search { mut culprit, .. } } = self;
        match (attempts, &mut culprit) {
            (Attempts { count: 0, .. }, _) => return Err(error),
            (Attempts { count: 1, has_culprit: true, .. }, Some(known)) => {
                known.refusals += 1;
                if known.refusals > MOST_REFUSALS {
                    return Err(error);
                }
            }
            (Attempts { count: 1, last: Some(identity), .. }, culprit) => {
                *culprit = Some(Culprit { identity, error, refusals: 1 });
            }
            _ => {}
        }
        Ok(Search { limit: Some((attempts.count / 2).max(1)), culprit })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_set, prelude::*};
    use sea_streamer_types::ErrorKind;

    use super::*;

    proptest! {
        #[test]
        fn a_search_blames_just_the_bad_records_in_few_refusals(bad in btree_set(0..5000u64, 1..5)) {
            let (mut search, mut next, mut blamed, mut refusals) = (Search::default(), 0, Vec::new(), 0);
            while next < 5000 && refusals < 1000 {
                let batch = next..5000.min(next + search.limit.unwrap_or(5000) as u64);
                let culprit = search.culprit.as_ref().map(|culprit| culprit.identity);
                let (last, has_culprit) = (search.limit.map(|_| batch.end - 1), culprit.is_some_and(|it| batch.contains(&it)));
                // A task that has just been opened may commit before it has any input.
                search.try_out(Attempts::default());
                let trial = search.try_out(Attempts { count: batch.clone().count(), last, has_culprit });
                if bad.range(batch.clone()).any(|record| Some(*record) != culprit) {
                    search = trial.narrow(Error::new(ErrorKind::TooLarge, "")).unwrap();
                    refusals += 1;
                } else {
                    blamed.extend(culprit.filter(|culprit| batch.contains(culprit)));
                    next = batch.end;
                }
            }
            prop_assert!(refusals <= 30 * bad.len(), "{refusals}");
            prop_assert_eq!(blamed, Vec::from_iter(bad));
        }
    }
}
