//! A task's claim, as its holder, the committer and joint transactions all see it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Result, backend::Claim};

/// A handle on an open task's claim. It does not keep the task open.
#[derive(Clone, Debug)]
pub struct SharedClaim(Arc<State>);

#[derive(Debug)]
struct State {
    task: String,
    holder: String,
    /// Or why nothing more can be committed under it.
    revision: Mutex<Result<u64>>,
}

impl SharedClaim {
    pub(super) fn new(task: &str) -> Self {
        let holder = uuid::Uuid::new_v4().simple().to_string();
        Self(Arc::new(State { task: task.to_owned(), holder, revision: Mutex::new(Ok(0)) }))
    }

    pub(super) fn task(&self) -> &str {
        &self.0.task
    }

    pub(super) fn holder(&self) -> &str {
        &self.0.holder
    }

    /// As the backend takes it.
    pub(super) fn current(&self) -> Claim {
        let revision = *self.0.revision.lock().as_ref().unwrap_or(&0);
        Claim { task: self.0.task.clone(), holder: self.0.holder.clone(), revision }
    }

    /// The first error lasts.
    pub(super) fn update(&self, next: Result<u64>) {
        let mut revision = self.0.revision.lock();
        if revision.is_ok() {
            *revision = next;
        }
    }

    /// # Errors
    /// The task is known to be fenced, closed, or part of a transaction whose outcome is unknown.
    pub fn check(&self) -> Result<()> {
        self.0.revision.lock().clone().map(drop)
    }
}
