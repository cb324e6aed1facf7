//! The task that reads ahead from a replayable backend.

use std::sync::Arc;

use super::state::Shared;
use crate::{
    Loss, Result, Timestamp,
    backend::{Backend, Fetched, Reader, Want},
    runtime::retry::Backoff,
};

/// So few messages go to a waiting program before the next read is made, which would delay them.
const TRICKLE: usize = 8;

/// `finish_at` is an `until=` that was still in the future at the start. `group` is given if its members
/// share the shards.
pub(super) async fn run(
    shared: Arc<Shared>,
    backend: Arc<dyn Backend>,
    mut reader: Box<dyn Reader>,
    finish_at: Option<Timestamp>,
    group: Option<String>,
) {
    let mut backoff = Backoff::new("reading").reporting_to(&shared.health);
    // Between that time and the ends being found, nobody can tell which messages are wanted.
    let awaits_ends = || {
        finish_at.is_some_and(|time| time.remaining().is_zero())
            && shared.lock().lanes.ends.is_none()
    };
    loop {
        let redirected = shared.redirect.notified();
        let (epochs, unchecked) = shared.lock().lanes.unchecked();
        if !unchecked.is_empty() {
            match backend.check_cursors(&unchecked).await {
                Ok(checked) => shared.update(|state| {
                    state.lanes.accept_checks(
                        &epochs,
                        checked,
                        backend.address(),
                        &mut state.inbox,
                    );
                }),
                Err(error) if error.is_retryable() => backoff.pause_after(&error).await,
                Err(error) => return shared.fail(error),
            }
            continue;
        }
        let (epochs, wants) = match &*shared.lock() {
            state if state.has_room() => state.lanes.wants(),
            _ => Default::default(),
        };
        if wants.is_empty() || awaits_ends() {
            shared.demand.notified().await;
            continue;
        }
        let mut result = tokio::select! {
            biased;
            () = redirected => continue,
            result = reader.read(&wants) => result,
        };
        if let (Ok(fetched), Some(group)) = (&mut result, &group)
            && let Err(error) = excuse_trimming(&shared, &*backend, group, &wants, fetched).await
        {
            result = Err(error);
        }
        match result {
            Ok(fetched) => {
                backoff.succeeded();
                if !fetched.is_empty() && !awaits_ends() {
                    let is_trickle = shared.update(|state| {
                        state.lanes.accept(&epochs, &wants, fetched, &mut state.inbox);
                        state.asked_for > 0 && (1..=TRICKLE).contains(&state.inbox.messages())
                    });
                    if is_trickle {
                        tokio::task::yield_now().await;
                    }
                }
                tokio::task::consume_budget().await;
            }
            Err(error) if error.is_retryable() => backoff.pause_after(&error).await,
            Err(error) => return shared.fail(error),
        }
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
