//! Setting a task's timers, and firing them in order.

use sea_streamer_types::{Bytes, Result};

use super::{
    attempt::Subject,
    context::Context,
    event::NO_TIME,
    graph::NodeId,
    program::{Naming, Program, Timed},
    state::{Clock, RowKey, Store, Tag, key_in, ordered, read_ordered},
};

const TIMERS_AT_ONCE: usize = 256;

const NEVER: i64 = i64::MAX;

/// A timer for this time fires before the next record, whatever event time is. So work that is too large
/// for one commit can go on in the next.
pub(super) const AT_ONCE: i64 = NO_TIME;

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
        self.expect_timer(node, clock, due, name);
    }

    /// Sets the timer that ends a new row.
    pub(super) fn end_row_at(&mut self, node: NodeId, store: &Store, due: i64, row: &[u8]) {
        self.rows.put_new(&store.timer(Clock::Event, due, store.name_in(row)), Bytes::new());
        self.expect_timer(node, Clock::Event, due, store.name_in(row));
    }

    fn expect_timer(&mut self, node: NodeId, clock: Clock, due: i64, name: &[u8]) {
        let next = &mut self.next_timers[node][clock as usize];
        if (due, name) < (next.0, &next.1) {
            *next = (due, RowKey::from_slice(name));
        }
    }

    /// Fires timers in order, moving event time along with them, up to `target`. Returns false if it
    /// has to be called again after a commit.
    #[inline]
    pub(super) fn advance(&mut self, program: &Program, target: i64) -> Result<bool> {
        let target = target.max(self.time);
        let is_done = program.timed.is_empty() || self.fire(program, Clock::Event, target)?;
        if is_done && !self.is_finishing {
            self.time = target;
        }
        Ok(is_done)
    }

    pub(super) fn fire(&mut self, program: &Program, clock: Clock, until: i64) -> Result<bool> {
        let depth = self.pipeline.depth;
        let nodes = if clock == Clock::Expiry { &program.expiring } else { &program.timed };
        loop {
            let waiting = nodes
                .iter()
                .filter(|timed| clock == Clock::Expiry || timed.depth == depth)
                .map(|timed| {
                    let due = self.next_timers[timed.node][clock as usize].0;
                    let is_delayed = clock != Clock::Wall && due != AT_ONCE;
                    (due.saturating_add(if is_delayed { timed.delay } else { 0 }), timed)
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
            let (prefix, limit) = (
                &end[..header - ordered(0).len()],
                if self.search.limit.is_some() { 1 } else { TIMERS_AT_ONCE },
            );
            let page = self.rows.scan_again(prefix, &start, &page_end, limit)?;
            let next = match page.get(limit - 1) {
                Some((key, _)) => Some(key.clone()),
                None => self.rows.scan_again(prefix, &page_end, &end, 1)?.pop().map(|(key, _)| key),
            };
            let place = |key: Bytes| {
                (
                    read_ordered(&key[header - ordered(0).len()..]),
                    RowKey::from_slice(&key[header..]),
                )
            };
            self.next_timers[timed.node][clock as usize] =
                next.map_or((NEVER, RowKey::new()), place);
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
        let Timed { store, naming, .. } = timed;
        let key = key_in(store.name_in(timer), *naming == Naming::Key);
        let row = if *naming == Naming::Key { store.row(key) } else { store.whole(name) };
        let subject = Subject::Stored { what: "a timer of", store, key, row: &row };
        let has_fired = self.attempt(subject, self.savepoint(), |cx| {
            cx.rows.delete_existing(timer)?;
            (timed.fire)(cx, clock, due, name)
        })?;
        if !has_fired {
            self.rows.delete(timer)?;
            if matches!(naming, Naming::Ending | Naming::EndingPair) {
                self.rows.delete(&row)?;
            }
            if let (Naming::EndingPair, [_, rest @ ..]) = (naming, name) {
                self.rows.delete(&store.whole(&[&[Tag::Right as u8], rest].concat()))?;
            }
        }
        Ok(())
    }

    /// Deletes the rows that have expired. Returns false if it has to be called again after a commit.
    pub(super) fn expire(&mut self, program: &Program) -> Result<bool> {
        self.fire(program, Clock::Expiry, self.least_time())
    }

    /// Schedules the periodic calls of the nodes that this task `has`.
    pub(super) fn start_ticks(&mut self, program: &Program, has: impl Fn(NodeId) -> bool) {
        let own = program.periodic.iter().enumerate().filter(|(_, periodic)| has(periodic.node));
        self.ticks =
            own.map(|(place, periodic)| (place, self.wall_clock + periodic.every)).collect();
    }

    /// Makes each periodic call that is due, once however many periods have passed.
    pub(super) fn tick(&mut self, program: &Program) -> Result<()> {
        for turn in 0..self.ticks.len() {
            let (place, due) = self.ticks[turn];
            let periodic = &program.periodic[place];
            if due > self.wall_clock {
                continue;
            }
            self.enter_depth(periodic.depth);
            if !self.is_full() {
                self.ticks[turn].1 =
                    self.wall_clock + periodic.every - (self.wall_clock - due) % periodic.every;
                let (store, savepoint) = (&periodic.store, self.settle());
                let subject =
                    Subject::Stored { what: "the periodic call of", store, key: b"", row: b"" };
                self.attempt(subject, savepoint, &periodic.call)?;
            }
        }
        self.enter_depth(self.pipeline.greatest_depth());
        Ok(())
    }

    /// No timer that goes by the clock, and no periodic call, is due before this.
    pub(super) fn next_clock_timer(&self, program: &Program) -> Option<i64> {
        let dues =
            program.timed.iter().map(|timed| self.next_timers[timed.node][Clock::Wall as usize].0);
        dues.chain(self.ticks.iter().map(|(_, due)| *due)).min().filter(|&due| due != NEVER)
    }
}
