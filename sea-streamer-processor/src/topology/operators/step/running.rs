//! Calling a step, and carrying out what it has asked for.

use std::{marker::PhantomData, sync::Arc};

use sea_streamer_types::{BoxError, Error, Result, Timestamp};

use super::{Keyed, Step, Tick, Timer, keyed::Loan};
use crate::{
    topology::{
        Meta, Value,
        context::Context,
        event::{Event, NO_TIME},
        expiry::Expiry,
        graph::Port,
        operators::stream::failure_of,
        program::{Naming, Periodic, Scope, Wiring},
        state::{Clock, Store},
    },
    wrong,
};

pub(super) struct Running<S> {
    pub(super) step: S,
    pub(super) store: Store,
    pub(super) expiry: Option<Expiry>,
    pub(super) period: Option<i64>,
    pub(super) changes_keys: bool,
}

enum Cause<V> {
    Record(Option<V>),
    Timer(Timer),
}

/// What the clock sets off has event time, if there is any yet.
fn event_time_or(cx: &Context, clock: i64) -> i64 {
    if cx.time == NO_TIME { clock } else { cx.time }
}

impl<S: Send + Sync + 'static> Running<S> {
    pub(super) fn wire<V: Value>(self: &Arc<Self>, wiring: &mut Wiring, from: Port)
    where
        S: Step<V>,
    {
        let (this, scope) = (self.clone(), wiring.scope());
        wiring.connect(from, move |cx, Event::<V> { meta, value }| {
            match cx.key_for(&this.store, &meta) {
                Some(_) => this.call(cx, &scope, meta, Cause::Record(value)),
                None => Ok(()),
            }
        });
        let (this, scope) = (self.clone(), wiring.scope());
        wiring.on_timer(&self.store, Naming::Key, move |cx, clock, due, key| {
            let at = Timestamp::from_millis(due);
            let (timer, time) = match clock {
                Clock::Wall => (Timer::Clock(at), event_time_or(cx, due)),
                _ => (Timer::Event(at), due),
            };
            this.call(cx, &scope, Meta::bare(key, time), Cause::<V>::Timer(timer))
        });
        if let Some(every) = self.period {
            let (this, scope, store) = (self.clone(), wiring.scope(), self.store.clone());
            let call = Box::new(move |cx: &mut _| this.tick::<V>(cx, &scope));
            let (node, depth) = (wiring.node, wiring.program.depths[wiring.node]);
            wiring.program.periodic.insert(0, Periodic { node, store, depth, every, call });
        }
    }

    fn failed(&self, cause: BoxError) -> Error {
        failure_of(format_args!("the step {:?}", self.store.name()), cause)
    }

    fn call<V: Value>(
        &self,
        cx: &mut Context,
        scope: &Scope<V, S::Output>,
        meta: Meta,
        cause: Cause<V>,
    ) -> Result<()>
    where
        S: Step<V>,
    {
        let (Self { step, store, expiry, .. }, now) = (self, scope.now(cx, &meta));
        let row = store.row(meta.key().unwrap_or_default());
        let (state, written) = store.get_cached(&mut cx.rows, &row)?.unzip();
        let is_live = expiry
            .as_ref()
            .zip(written)
            .is_none_or(|(expiry, written)| expiry.is_live(written, now));
        let mut keyed = Keyed {
            state: state.filter(|_| is_live),
            meta,
            clock: Timestamp::from_millis(cx.wall_clock),
            outputs: Default::default(),
            timers: Vec::new(),
            loan: Loan::new(scope.node, now),
        };
        let fired = if let Cause::Timer(timer) = cause { Some(timer.parts()) } else { None };
        let call = |keyed: &mut _| match cause {
            Cause::Record(value) => step.on_record(value, keyed),
            Cause::Timer(timer) => step.on_timer(timer, keyed),
        };
        Loan::lend(
            cx,
            &mut keyed,
            |it| &mut it.loan,
            |it| call(it).map_err(|cause| self.failed(cause)),
        )?;

        let Keyed { state, meta, outputs, timers, .. } = keyed;
        match (state, expiry) {
            (Some(state), Some(expiry)) => {
                let time = meta.time.max(now).max(written.unwrap_or(NO_TIME));
                if expiry.needs_timer(written, time) {
                    expiry.set_timer(cx, &row, time);
                }
                store.put_cached(&mut cx.rows, &row, state, time)?;
            }
            (Some(state), None) => store.put_cached(&mut cx.rows, &row, state, meta.time)?,
            (None, _) if written.is_some() => cx.rows.delete(&row)?,
            (None, _) => {}
        }
        for (timer, is_set) in timers {
            let ((clock, due), key) = (timer.parts(), meta.key().unwrap_or_default());
            match fired {
                _ if !is_set => cx.rows.delete(&store.timer(clock, due, key))?,
                Some((same, last)) if same == clock && due <= last => {
                    return Err(self.failed("a timer set another that is not later".into()));
                }
                Some(_) if cx.is_finishing && clock == Clock::Event => {}
                _ => cx.set_timer(scope.node, store, clock, due, key),
            }
        }
        for record in outputs.0 {
            let event = record.into_event(meta.clone())?;
            if !self.changes_keys && event.meta.key != meta.key {
                let name = store.name();
                return Err(wrong(format!(
                    "the step {name:?} sends a record with another key; declare that with StepSetup::changes_keys"
                )));
            }
            scope.out.emit(cx, event.meta, event.value)?;
        }
        Ok(())
    }

    fn tick<V: Value>(&self, cx: &mut Context, scope: &Scope<V, S::Output>) -> Result<()>
    where
        S: Step<V>,
    {
        let meta = Meta::keyless(event_time_or(cx, cx.wall_clock));
        let mut tick = Tick {
            clock: Timestamp::from_millis(cx.wall_clock),
            shard: cx.shard,
            store: self.store.clone(),
            expiry: self.expiry.clone(),
            outputs: Vec::new(),
            loan: Loan::new(scope.node, scope.now(cx, &meta)),
            state: PhantomData,
        };
        Loan::lend(
            cx,
            &mut tick,
            |it| &mut it.loan,
            |it| self.step.on_tick(it).map_err(|cause| self.failed(cause)),
        )?;
        tick.outputs.into_iter().try_for_each(|record| {
            let Event { meta, value } = record.into_event(meta.clone())?;
            scope.out.emit(cx, meta, value)
        })
    }
}
