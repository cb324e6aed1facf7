//! Reads ahead from a replayable backend, into a consumer's inbox.

use std::sync::Arc;

use super::state::Shared;
use crate::{
    Loss, Result, Timestamp,
    backend::{Backend, Fetched, Reader, Want},
    model::ticket::Epoch,
    runtime::shards::reader::{Buffer, read_ahead},
};

/// So few messages go to a waiting program before the next read is made, which would delay them.
const TRICKLE: usize = 8;

pub(super) struct Fetcher {
    pub(super) shared: Arc<Shared>,
    pub(super) backend: Arc<dyn Backend>,
    /// An `until=` that was still in the future at the start.
    pub(super) finish_at: Option<Timestamp>,
    /// Present if its members share the shards.
    pub(super) group: Option<String>,
}

impl Fetcher {
    pub(super) async fn run(self, reader: Box<dyn Reader>) {
        let shared = self.shared.clone();
        shared.fail(read_ahead(reader, self, &shared.steering, &shared.health).await);
    }

    /// Between `finish_at` and the ends being found, nobody can tell which messages are wanted.
    fn awaits_ends(&self) -> bool {
        self.finish_at.is_some_and(|time| time.remaining().is_zero())
            && self.shared.lock().lanes.ends.is_none()
    }
}

impl Buffer for Fetcher {
    type Id = Epoch;

    async fn wants(&mut self) -> Result<(Vec<Epoch>, Vec<Want>)> {
        loop {
            let (epochs, unchecked) = self.shared.lock().lanes.unchecked();
            if unchecked.is_empty() {
                break;
            }
            let checked = self.backend.check_cursors(&unchecked).await?;
            self.shared.update(|state| {
                let address = self.backend.address();
                state.lanes.accept_checks(&epochs, checked, address, &mut state.inbox);
            });
        }
        let (may_read, state) = (!self.awaits_ends(), self.shared.lock());
        Ok(if may_read && state.has_room() { state.lanes.wants() } else { Default::default() })
    }

    async fn accept(
        &mut self,
        ids: &[Epoch],
        wants: &[Want],
        mut read: Vec<Fetched>,
    ) -> Result<()> {
        if let Some(group) = &self.group {
            excuse_trimming(&self.shared, &*self.backend, group, wants, &mut read).await?;
        }
        if read.is_empty() || self.awaits_ends() {
            return Ok(());
        }
        let is_trickle = self.shared.update(|state| {
            state.lanes.accept(ids, wants, read, &mut state.inbox);
            state.asked_for > 0 && (1..=TRICKLE).contains(&state.inbox.messages())
        });
        if is_trickle {
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

/// A member that was frozen or cut off has yet to hear that its shard went to another. What that one has
/// passed since, the group has not lost.
async fn excuse_trimming(
    shared: &Shared,
    backend: &dyn Backend,
    group: &str,
    wants: &[Want],
    fetched: &mut [Fetched],
) -> Result<()> {
    for progress in fetched {
        let Fetched::Lost(place, to, error) = &*progress else { continue };
        let Some(Want { shard, .. }) = wants.get(*place) else { continue };
        if matches!(error.loss(), Some((_, Loss::Trimmed(_)))) {
            let stored =
                backend.positions(group, std::slice::from_ref(shard)).await?.pop().flatten();
            let ours = shared.lock().lanes.of(shard).and_then(|lane| lane.stored);
            if stored != ours && stored.is_some_and(|stored| stored.next >= to.next) {
                *progress = Fetched::Skipped(*place, *to);
            }
        }
    }
    Ok(())
}
