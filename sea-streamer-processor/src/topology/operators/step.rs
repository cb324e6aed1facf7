//! The low-level operator, with state and timers for each key.

use std::sync::Arc;

use sea_streamer_types::{BoxError, Error, ErrorKind, Result, Timestamp};

use super::Stream;
use crate::topology::{
    Data, Meta, Value,
    context::Context,
    event::{Event, NO_TIME, bounded},
    graph::STEP,
    program::Scope,
    state::{Clock, Store},
};

/// An operator of your own, for [`Stream::process`]. After an error the record or the timer has
/// [failed](crate::topology::Application::on_failure), unless that is a retryable [`Error`], which has the
/// task start again from its checkpoint.
pub trait Step<V>: Send + Sync + 'static {
    /// What it keeps for each key.
    type State: Data;
    /// What it emits.
    type Output: Value;

    /// Handles a record that has a key. A tombstone's value is `None`.
    fn on_record(
        &self,
        value: Option<V>,
        keyed: &mut Keyed<Self::State, Self::Output>,
    ) -> Result<(), BoxError>;

    /// Handles a timer that has come due. Any that it sets on the same clock must be later.
    fn on_timer(
        &self,
        _timer: Timer,
        _keyed: &mut Keyed<Self::State, Self::Output>,
    ) -> Result<(), BoxError> {
        Ok(())
    }
}

/// A moment at which a [`Step`] is to be called for a key. It is stored, and fires once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timer {
    /// In event time. Finishing fires all of these, but not those that they set in turn.
    Event(Timestamp),
    /// By the machine's clock, but only when what had arrived by then has been handled, so that a backlog
    /// is not taken for silence. Without a backlog, that is within a second or two.
    Clock(Timestamp),
}

impl Timer {
    fn parts(self) -> (Clock, i64) {
        match self {
            Self::Event(time) => (Clock::Event, bounded(time)),
            Self::Clock(time) => (Clock::Wall, bounded(time)),
        }
    }
}

/// What a [`Step`] has of one key, during one call.
pub struct Keyed<S, O> {
    /// The key's state. It is stored after the call, and `None` deletes it.
    pub state: Option<S>,
    meta: Meta,
    clock: Timestamp,
    outputs: Vec<O>,
    /// Each with whether it is set or cancelled.
    timers: Vec<(Timer, bool)>,
}

impl<S, O> Keyed<S, O> {
    /// The key, and the time of the record or the event-time timer. For a clock timer, that is event
    /// time, if there is any yet.
    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    /// The machine's clock, or the [test driver's](crate::topology::TestDriver::advance_clock).
    pub fn clock(&self) -> Timestamp {
        self.clock
    }

    /// Emits a value with this key and time.
    pub fn emit(&mut self, value: O) {
        self.outputs.push(value);
    }

    /// Sets a timer for this key, unless it has that very one.
    pub fn set_timer(&mut self, timer: Timer) {
        self.timers.push((timer, true));
    }

    /// Cancels a timer, if this key has it.
    pub fn cancel_timer(&mut self, timer: Timer) {
        self.timers.push((timer, false));
    }
}

enum Cause<V> {
    Record(Option<V>),
    Timer(Timer),
}

fn call<V: Value, S: Step<V>>(
    step: &S,
    store: &Store,
    cx: &mut Context,
    scope: &Scope<V, S::Output>,
    meta: Meta,
    cause: Cause<V>,
) -> Result<()> {
    let key = meta.key.clone().unwrap_or_default();
    let (row, clock) = (store.row(&key), Timestamp::from_millis(cx.wall_clock));
    let state = store.get(&cx.rows, &row)?.map(|(state, _)| state);
    let mut keyed = Keyed { state, meta, clock, outputs: Vec::new(), timers: Vec::new() };
    let failed = |cause: BoxError| {
        Error::new(ErrorKind::Handler, format!("the step {:?} failed", store.name()))
            .with_retryable(cause.downcast_ref().is_some_and(Error::is_retryable))
            .with_source(cause)
    };
    let fired = match cause {
        Cause::Record(value) => step.on_record(value, &mut keyed).map(|()| None),
        Cause::Timer(timer) => step.on_timer(timer, &mut keyed).map(|()| Some(timer.parts())),
    };
    let fired = fired.map_err(failed)?;
    match &keyed.state {
        Some(state) => store.put(&mut cx.rows, &row, state, keyed.meta.time)?,
        None => cx.rows.delete(&row)?,
    }
    for (timer, is_set) in keyed.timers {
        let (clock, due) = timer.parts();
        match fired {
            _ if !is_set => cx.rows.delete(&store.timer(clock, due, &key))?,
            Some((same, last)) if same == clock && due <= last => {
                return Err(failed("a timer set another that is not later".into()));
            }
            Some(_) if cx.is_finishing && clock == Clock::Event => {}
            _ => cx.set_timer(scope.node, store, clock, due, &key),
        }
    }
    keyed
        .outputs
        .into_iter()
        .try_for_each(|value| scope.out.emit(cx, keyed.meta.clone(), Some(value)))
}

impl<V: Data> Stream<V> {
    /// Runs `step` for each record, with its state and timers in the store `name`.
    pub fn process<S: Step<V>>(&self, name: &str, step: S) -> Stream<S::Output> {
        let (stream, shared) = (self.by_key(name), Arc::new((step, self.topology.store(name))));
        let timed = shared.clone();
        let output = stream.then(
            stream.node(STEP).with_store(&shared.1).holding::<S::State>(b'k', &shared.1),
            move |cx, Event { meta, value }, scope| match cx.key_for(&shared.1, &meta) {
                Some(_) => call(&shared.0, &shared.1, cx, scope, meta, Cause::Record(value)),
                None => Ok(()),
            },
        );
        self.topology.wire(output.port, move |wiring| {
            let (shared, scope) = (timed.clone(), wiring.scope());
            wiring.on_timer(&timed.1, true, move |cx, clock, due, key| {
                let at = Timestamp::from_millis(due);
                let (timer, time) = match clock {
                    Clock::Event => (Timer::Event(at), due),
                    Clock::Wall => {
                        (Timer::Clock(at), if cx.time == NO_TIME { due } else { cx.time })
                    }
                };
                call(&shared.0, &shared.1, cx, &scope, Meta::bare(key, time), Cause::Timer(timer))
            });
        });
        output
    }
}
