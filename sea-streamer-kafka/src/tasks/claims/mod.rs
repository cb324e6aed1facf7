//! Fencing tasks, where the server can fence only a whole session. `docs/architecture.md` has the
//! argument for it, and `simulation.rs` attacks it.
//!
//! To open a task, a session appends a claim, reads the topic to its end, and fences every session with
//! an earlier claim that is not released. A session that is fenced goes on under a new name, with those
//! of its tasks that nobody has opened meanwhile.

mod ledger;
#[cfg(test)]
mod simulation;

use std::collections::{BTreeMap, HashSet};

pub(super) use ledger::{Entry, Ledger};
use sea_streamer_types::{
    Error, ErrorKind, Result,
    backend::{Claim, async_trait},
};

use super::transaction::Failed;

/// How often one call goes on under a new name, while other sessions take tasks from this one.
const ATTEMPTS: usize = 5;

/// What the protocol needs of Kafka.
#[async_trait]
pub(super) trait Cluster: Send {
    type Work: Sync;
    type Done: Send;

    /// Changes when the topic of claims has lost anything.
    async fn generation(&mut self) -> Result<u64>;

    /// Takes a name that no session has had, and writes under it from now on.
    async fn begin(&mut self) -> Result<String>;

    /// When this returns, the session's last transaction is decided and it can commit no other.
    async fn fence(&mut self, session: &str) -> Result<()>;

    /// Commits the entries, and returns the offset after the last.
    async fn append(&mut self, entries: &[Entry]) -> Result<u64>;

    /// Adds what it lacks, aborted entries too, up to the topic's end. That is `end` at least.
    async fn read(&mut self, ledger: Ledger, end: u64) -> Result<Ledger>;

    /// [`Fenced`](ErrorKind::Fenced) means that nothing was committed.
    async fn commit(&mut self, work: &Self::Work) -> Result<Self::Done, Failed>;

    fn error(&self, kind: ErrorKind, message: &str) -> Error;

    /// The error for a task that has a later holder.
    fn fenced(&self) -> Error;
}

pub(super) struct Claims<C> {
    pub(super) cluster: C,
    pub(super) ledger: Ledger,
    generation: Option<u64>,
    session: Option<String>,
    /// False once the session may have been fenced, or may have a transaction that is not decided.
    is_sound: bool,
    /// Each task's holder.
    held: BTreeMap<String, String>,
    /// The holders whose claims the topic has lost.
    forgotten: HashSet<String>,
    /// What goes with the next entries. It is true whether or not it is ever written.
    notes: Vec<Entry>,
}

impl<C: Cluster> Claims<C> {
    pub(super) fn new(cluster: C) -> Self {
        Self {
            cluster,
            ledger: Ledger::default(),
            generation: None,
            session: None,
            is_sound: false,
            held: BTreeMap::new(),
            forgotten: HashSet::new(),
            notes: Vec::new(),
        }
    }

    /// Makes each holder the only one of its task. Both are in that order: the task, then the holder.
    pub(super) async fn claim(&mut self, wanted: &[(String, String)]) -> Result<()> {
        for (task, _) in wanted {
            self.held.remove(task);
        }
        let mut attempts = 1..ATTEMPTS;
        while let Err(error) = self.try_to_claim(wanted).await {
            // The name may also have expired while the session was idle.
            let is_of_the_name = error.kind() == ErrorKind::Fenced || !self.is_sound;
            if !(is_of_the_name && passes(&error)) || attempts.next().is_none() {
                return Err(self.not_written(error));
            }
        }
        self.held.extend(wanted.iter().cloned());
        Ok(())
    }

    async fn try_to_claim(&mut self, wanted: &[(String, String)]) -> Result<()> {
        let session = self.renew().await?;
        let entries = wanted.iter().cloned().flat_map(|(task, holder)| {
            [
                Entry::Claim { session: session.clone(), task: task.clone() },
                Entry::Holder { task, holder },
            ]
        });
        let end = self.append(entries.collect()).await?;
        self.catch_up(end).await?;
        let tasks: Vec<_> = wanted.iter().map(|(task, _)| task.as_str()).collect();
        for rival in self.ledger.claimants(&tasks, end) {
            if rival != session {
                self.fence(&rival).await?;
            }
        }
        Ok(())
    }

    /// Saves whoever opens the task next from fencing this session. Returns whether it was the holder.
    pub(super) fn release(&mut self, Claim { task, holder, .. }: &Claim) -> bool {
        self.forgotten.remove(holder);
        if self.held.get(task).is_some_and(|present| present != holder) {
            return false;
        }
        self.held.remove(task);
        let session = self.session.clone();
        self.notes.extend(session.map(|session| Entry::Release { session, task: task.clone() }));
        true
    }

    pub(super) fn note(&mut self, entry: Entry) {
        self.notes.push(entry);
    }

    /// Writes the notes, unless that would take a new name.
    pub(super) async fn flush(&mut self) -> Result<()> {
        if self.is_sound && !self.notes.is_empty() {
            self.append(Vec::new()).await?;
        }
        Ok(())
    }

    pub(super) async fn commit(&mut self, claims: &[Claim], work: &C::Work) -> Result<C::Done> {
        for _ in 0..ATTEMPTS {
            match self.renew().await {
                Err(error) if error.kind() == ErrorKind::Fenced => continue,
                renewed => renewed.map_err(|error| self.not_written(error))?,
            };
            claims.iter().try_for_each(|claim| self.check(claim))?;
            self.is_sound = false;
            match self.cluster.commit(work).await {
                Ok(done) => {
                    self.is_sound = true;
                    return Ok(done);
                }
                Err(failed) if failed.error.kind() == ErrorKind::Fenced => {}
                Err(Failed { error, spends_id }) => {
                    self.is_sound = !spends_id;
                    return Err(error);
                }
            }
        }
        Err(self.cluster.error(ErrorKind::Unavailable, "other instances keep taking tasks over"))
    }

    fn check(&self, Claim { task, holder, .. }: &Claim) -> Result<()> {
        if self.forgotten.contains(holder) {
            let message = "the task's claim has been deleted, replaced or cut short; nothing was \
                           committed, and the task must be opened again";
            return Err(self.cluster.error(ErrorKind::OutcomeUnknown, message));
        }
        if self.held.get(task) == Some(holder) { Ok(()) } else { Err(self.cluster.fenced()) }
    }

    /// Returns the session's name, which is a new one unless the last was sound.
    pub(super) async fn renew(&mut self) -> Result<String> {
        let generation = self.cluster.generation().await?;
        if self.generation.replace(generation) != Some(generation) {
            self.forgotten.extend(std::mem::take(&mut self.held).into_values());
            (self.ledger, self.is_sound) = (Ledger::default(), false);
        }
        match self.session.clone() {
            Some(session) if self.is_sound => return Ok(session),
            Some(spent) => self.fence(&spent).await?,
            None => {}
        }
        self.session = None;
        let session = self.cluster.begin().await?;
        self.session = Some(session.clone());
        if !self.held.is_empty() {
            let claim =
                |task: &String| Entry::Claim { session: session.clone(), task: task.clone() };
            let end = self.append(self.held.keys().map(claim).collect()).await?;
            self.is_sound = false;
            self.catch_up(end).await?;
            for (task, holder) in std::mem::take(&mut self.held) {
                let last = self.ledger.holder(&task);
                if last == Some(&holder) {
                    self.held.insert(task, holder);
                } else {
                    self.forgotten.extend(last.is_none().then_some(holder));
                    self.notes.push(Entry::Release { session: session.clone(), task });
                }
            }
        }
        self.is_sound = true;
        Ok(session)
    }

    async fn fence(&mut self, session: &str) -> Result<()> {
        self.cluster.fence(session).await?;
        self.notes.extend(self.ledger.release_all(session));
        Ok(())
    }

    /// The notes go first, so that a task that was released and is claimed again ends up claimed.
    async fn append(&mut self, entries: Vec<Entry>) -> Result<u64> {
        self.is_sound = false;
        let end = self.cluster.append(&[&self.notes[..], &entries].concat()).await?;
        self.notes.clear();
        self.is_sound = true;
        Ok(end)
    }

    async fn catch_up(&mut self, end: u64) -> Result<()> {
        self.ledger = self.cluster.read(std::mem::take(&mut self.ledger), end).await?;
        Ok(())
    }

    /// Whatever became of the protocol's own transaction, it had nothing of a task's.
    fn not_written(&self, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Fenced | ErrorKind::OutcomeUnknown) {
            return error;
        }
        self.cluster.error(ErrorKind::Unavailable, "cannot claim the task").with_source(error)
    }
}

fn passes(error: &Error) -> bool {
    error.is_retryable() || matches!(error.kind(), ErrorKind::Fenced | ErrorKind::OutcomeUnknown)
}
