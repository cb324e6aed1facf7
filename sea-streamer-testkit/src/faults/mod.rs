//! Makes chosen calls to any backend fail or wait.

mod backend;
mod parts;

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use sea_streamer_types::{Error, Result, Streamer};
use tokio::sync::Notify;

/// A kind of call that the library makes to a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Sending a batch of messages.
    Write,
    /// Fetching messages, or claiming them from a work queue.
    Read,
    /// Storing a group's positions, or acknowledging to a work queue.
    Commit,
    /// Keeping up a group's membership, on a backend that does so by leases.
    Lease,
    /// Taking over a task.
    OpenTask,
    /// Committing a transaction, which may be that of several tasks.
    Transaction,
    /// Asking for shard counts, positions, identities or a task's rows.
    Lookup,
}

/// What happens to a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// It fails without reaching the server. The library repeats it if the error
    /// [is retryable](Error::is_retryable).
    Fail(Error),
    /// It takes effect and then fails, as when the answer is lost. A real backend calls that
    /// [`OutcomeUnknown`](sea_streamer_types::ErrorKind::OutcomeUnknown) if the call wrote something.
    FailAfter(Error),
    /// It reaches the server so much later.
    Delay(Duration),
    /// It takes effect, and its answer comes so much later.
    DelayAfter(Duration),
    /// It reaches the server only after [`Faults::clear`].
    Hold,
}

/// Decides which calls fail or wait, in the streamers that it has [wrapped](Self::wrap). Clones share
/// their rules. A call that is already under way is left alone, and so is administration.
///
/// ```
/// # use sea_streamer_testkit::{Call, Fault, Faults};
/// # use sea_streamer_types::{Error, ErrorKind, ProducerOptions, Result, Streamer};
/// # async fn test(streamer: impl Streamer) -> Result<()> {
/// let faults = Faults::new();
/// let producer = faults.wrap(&streamer).producer("orders", ProducerOptions::new()).await?;
/// faults.once(Call::Write, Fault::Fail(Error::new(ErrorKind::Backend, "no room")));
/// assert!(producer.send("tea").await?.await.is_err());
/// assert!(producer.send("coffee").await?.await.is_ok());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Faults(Arc<Shared>);

#[derive(Default)]
struct Shared {
    rules: Mutex<Rules>,
    cleared: Notify,
}

type Decide = Box<dyn FnMut(Call) -> Option<Fault> + Send>;

#[derive(Default)]
struct Rules {
    once: HashMap<Call, VecDeque<Fault>>,
    always: HashMap<Call, Fault>,
    otherwise: Option<Decide>,
    injected: usize,
}

impl Faults {
    /// No call is affected yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same server, behind these rules. For a processor or a topology, wrap in the function that
    /// you register for the URL's scheme.
    pub fn wrap<S: Streamer + ?Sized>(&self, streamer: &S) -> impl Streamer + Clone + use<S> {
        backend::Wrapped { inner: streamer.backend(), faults: self.clone() }
    }

    /// Affects one coming call, after those that earlier calls of this method affect.
    pub fn once(&self, call: Call, fault: Fault) {
        self.0.rules.lock().once.entry(call).or_default().push_back(fault);
    }

    /// Affects every such call, until [`clear`](Self::clear).
    pub fn always(&self, call: Call, fault: Fault) {
        self.0.rules.lock().always.insert(call, fault);
    }

    /// Has a function decide each call that no other rule affects. It must not use these `Faults`.
    pub fn otherwise(&self, decide: impl FnMut(Call) -> Option<Fault> + Send + 'static) {
        self.0.rules.lock().otherwise = Some(Box::new(decide));
    }

    /// Forgets all rules, and lets the calls go on that are [held](Fault::Hold).
    pub fn clear(&self) {
        let mut rules = self.0.rules.lock();
        *rules = Rules { injected: rules.injected, ..Rules::default() };
        self.0.cleared.notify_waiters();
    }

    /// How many calls have met a fault so far.
    pub fn injected(&self) -> usize {
        self.0.rules.lock().injected
    }

    /// Decides a call, and does what comes before it reaches the server.
    async fn before(&self, call: Call) -> Result<Afterwards> {
        let cleared = self.0.cleared.notified();
        let fault = {
            let rules = &mut *self.0.rules.lock();
            let fault = (rules.once.get_mut(&call).and_then(VecDeque::pop_front))
                .or_else(|| rules.always.get(&call).cloned())
                .or_else(|| rules.otherwise.as_mut()?(call));
            rules.injected += usize::from(fault.is_some());
            fault
        };
        match &fault {
            Some(Fault::Fail(error)) => return Err(error.clone()),
            Some(Fault::Delay(delay)) => tokio::time::sleep(*delay).await,
            Some(Fault::Hold) => cleared.await,
            _ => {}
        }
        Ok(Afterwards(fault))
    }

    async fn around<T>(&self, call: Call, real: impl Future<Output = Result<T>>) -> Result<T> {
        let afterwards = self.before(call).await?;
        afterwards.answer(real.await).await
    }
}

/// What is left of a fault once its call has reached the server.
struct Afterwards(Option<Fault>);

impl Afterwards {
    async fn answer<T>(self, real: Result<T>) -> Result<T> {
        match self.0 {
            Some(Fault::FailAfter(error)) => return Err(error),
            Some(Fault::DelayAfter(delay)) => tokio::time::sleep(delay).await,
            _ => {}
        }
        real
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").field("injected", &self.injected()).finish_non_exhaustive()
    }
}
