//! The task that reads ahead from a replayable backend.

use std::sync::Arc;

use super::state::Shared;
use crate::{
    Timestamp,
    backend::{Backend, Reader},
    retry::Backoff,
};

/// So few messages go to a waiting program before the next read is made, which would delay them.
const TRICKLE: usize = 8;

/// `finish_at` is an `until=` that was still in the future at the start.
pub(super) async fn run(
    shared: Arc<Shared>,
    backend: Arc<dyn Backend>,
    mut reader: Box<dyn Reader>,
    finish_at: Option<Timestamp>,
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
        let result = tokio::select! {
            biased;
            () = redirected => continue,
            result = reader.read(&wants) => result,
        };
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
