//! Setting a task's timers, and firing them in order.

use sea_streamer_types::{Bytes, Result};

use super::{
    attempt::Subject,
    context::Context,
    graph::NodeId,
    program::{Program, Timed},
    state::{Clock, Store, key_in, ordered, read_ordered},
};

const TIMERS_AT_ONCE: usize = 256;

const NEVER: i64 = i64::MAX;

impl Context {
    pub(super) fn set_timer(
        &mut self,
        node: NodeId,
        store: &Store,
        clock: Clock,
        due: i64,
        name: &[u8],
    ) {
        self.rows.put(&store.timer(clock, due, name), Bytes::new());
        let next = &mut self.next_timers[node][clock as usize];
        if (due, name) < (next.0, &next.1) {
            *next = (due, name.to_vec());
        }
    }

    /// Fires timers in order, moving event time along with them, up to `target`. Returns false if it
    /// has to be called again after a commit.
    #[inline]
    pub(super) fn advance(&mut self, program: &Program, target: i64) -> Result<bool> {
        let target = target.max(self.time);
        let is_done = self.fire(program, Clock::Event, target)?;
        if is_done && !self.is_finishing {
            self.time = target;
        }
        Ok(is_done)
    }

    pub(super) fn fire(&mut self, program: &Program, clock: Clock, until: i64) -> Result<bool> {
        loop {
            let waiting = program.timed.iter().map(|timed| {
                let due = self.next_timers[timed.node][clock as usize].0;
                (due.saturating_add(if clock == Clock::Event { timed.delay } else { 0 }), timed)
            });
            let next = waiting.min_by_key(|(moment, _)| *moment);
            let Some((moment, timed)) =
                next.filter(|&(moment, _)| moment <= until && moment != NEVER)
            else {
                return Ok(true);
            };
            if self.is_full() {
                return Ok(false);
            }
            let (due, name) = self.next_timers[timed.node][clock as usize].clone();
            let (start, end) =
                (timed.store.timer(clock, due, &name), timed.store.timer(clock, NEVER, b""));
            let (page_end, header) = (timed.store.timer(clock, due + 1, b""), end.len());
            let page = self.rows.scan(
                &start,
                &page_end,
                if self.search.limit.is_some() { 1 } else { TIMERS_AT_ONCE },
            )?;
            let next = match page.last() {
                Some((key, _)) => Some(key.clone()),
                None => self.rows.scan(&start, &end, 1)?.pop().map(|(key, _)| key),
            };
            let place = |key: Bytes| {
                (read_ordered(&key[header - ordered(0).len()..]), key[header..].to_vec())
            };
            self.next_timers[timed.node][clock as usize] = next.map_or((NEVER, Vec::new()), place);
            for (key, _) in page {
                if clock == Clock::Event {
                    self.time = self.time.max(moment);
                }
                self.fire_one(timed, clock, due, &key, &key[header..])?;
            }
        }
    }

    /// A timer that is given up is gone, and so is the window or the record that it would have closed.
    fn fire_one(
        &mut self,
        timed: &Timed,
        clock: Clock,
        due: i64,
        timer: &[u8],
        name: &[u8],
    ) -> Result<()> {
        let Timed { store, is_step, .. } = timed;
        let key = key_in(store.name_in(timer), *is_step);
        let row = if *is_step { store.row(key) } else { store.whole(name) };
        let subject = Subject::Stored { what: "a timer of", store, key, row: &row };
        let has_fired = self.attempt(subject, self.savepoint(), |cx| {
            cx.rows.delete(timer)?;
            (timed.fire)(cx, clock, due, name)
        })?;
        if !has_fired {
            self.rows.delete(timer)?;
            if !is_step {
                self.rows.delete(&row)?;
            }
        }
        Ok(())
    }

    /// No timer that goes by the clock is due before this.
    pub(super) fn next_clock_timer(&self, program: &Program) -> Option<i64> {
        let dues =
            program.timed.iter().map(|timed| self.next_timers[timed.node][Clock::Wall as usize].0);
        dues.min().filter(|&due| due != NEVER)
    }
}
