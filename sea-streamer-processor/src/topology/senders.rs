//! Where the tasks that write a repartitioning stand, as one of its readers knows it. It is pure.
//!
//! A reader needs only the slowest sender of each activity, and the furthest. So an instance speaks for
//! all its tasks at once, and what a reader keeps grows with the instances and not with the shards.

use serde::{Deserialize, Serialize};

use super::event::NO_TIME;

/// Whether a task, or one of its inputs, may have more right now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Activity {
    Idle,
    CaughtUp,
    /// Also when nobody is running the task, and so nobody can tell.
    Behind,
}

/// Where a sending task stands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Watermark {
    pub(super) time: i64,
    #[serde(rename = "pace")]
    pub(super) activity: Activity,
}

impl Watermark {
    const UNHEARD: Self = Self { time: NO_TIME, activity: Activity::Behind };
}

/// Who will speak for a task next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    /// This instance.
    Running,
    /// Its next holder.
    GivenUp,
    /// Nobody, in this run.
    Ended,
}

/// A cohort keeps its figures when tasks leave it. So one that nobody will speak for again must not have
/// those of a task that goes on elsewhere.
pub(super) fn cohorts_of(
    tasks: impl Iterator<Item = (u32, Watermark, Standing)> + Clone,
) -> Vec<Cohort> {
    let cohort = |wanted| {
        let members = tasks.clone().filter(|(.., standing)| *standing == wanted);
        Cohort::of(members.map(|(task, watermark, _)| (task, watermark)))
    };
    [Standing::Running, Standing::GivenUp, Standing::Ended].into_iter().filter_map(cohort).collect()
}

/// Some tasks that were announced together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Cohort {
    /// A bit for each task, from the lowest.
    tasks: Vec<u64>,
    /// One task for each activity that any of them has.
    slowest: Vec<(u32, Watermark)>,
    furthest: i64,
}

fn bit_of(task: u32) -> (usize, u64) {
    ((task / u64::BITS) as usize, 1 << (task % u64::BITS))
}

impl Cohort {
    /// `None` if there are no tasks.
    fn of(tasks: impl IntoIterator<Item = (u32, Watermark)>) -> Option<Self> {
        let mut cohort = Self { tasks: Vec::new(), slowest: Vec::new(), furthest: NO_TIME };
        for (task, watermark) in tasks {
            let (word, bit) = bit_of(task);
            cohort.tasks.resize(cohort.tasks.len().max(word + 1), 0);
            cohort.tasks[word] |= bit;
            cohort.include(task, watermark);
        }
        (!cohort.tasks.is_empty()).then_some(cohort)
    }

    fn include(&mut self, task: u32, watermark: Watermark) {
        self.furthest = self.furthest.max(watermark.time);
        match self.slowest.iter_mut().find(|(_, known)| known.activity == watermark.activity) {
            Some(slowest) if watermark.time < slowest.1.time => *slowest = (task, watermark),
            Some(_) => {}
            None => self.slowest.push((task, watermark)),
        }
    }

    fn has(&self, task: u32) -> bool {
        let (word, bit) = bit_of(task);
        self.tasks.get(word).is_some_and(|word| word & bit != 0)
    }

    fn len(&self) -> u32 {
        self.tasks.iter().map(|word| word.count_ones()).sum()
    }

    fn has_idle(&self) -> bool {
        self.slowest.iter().any(|(_, watermark)| watermark.activity == Activity::Idle)
    }
}

/// Every sending task is in exactly one cohort. There are none if the reader needs no watermarks.
#[derive(Default)]
pub(super) struct Senders {
    count: u32,
    /// Each with its number of tasks.
    cohorts: Vec<(Cohort, u32)>,
}

impl Senders {
    pub(super) fn unheard(count: u32) -> Self {
        let all = Cohort::of((0..count).map(|task| (task, Watermark::UNHEARD)));
        Self { count, cohorts: all.into_iter().map(|all| (all, count)).collect() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.cohorts.is_empty()
    }

    pub(super) fn cohorts(&self) -> impl Iterator<Item = &Cohort> {
        self.cohorts.iter().map(|(cohort, _)| cohort)
    }

    /// The cohorts that its tasks leave keep their figures. That can only hold event time back, and
    /// only until the rest are announced.
    pub(super) fn hear_cohort(&mut self, mut cohort: Cohort) {
        let named = std::mem::take(&mut cohort.tasks);
        for (earlier, len) in &mut self.cohorts {
            cohort.tasks.resize(cohort.tasks.len().max(earlier.tasks.len().min(named.len())), 0);
            for ((left, named), taken) in
                earlier.tasks.iter_mut().zip(&named).zip(&mut cohort.tasks)
            {
                *taken |= *left & named;
                *left &= !named;
            }
            *len = earlier.len();
        }
        let len = cohort.len();
        self.cohorts.push((cohort, len));
        self.cohorts.retain(|(_, len)| *len > 0);
    }

    pub(super) fn hear_task(&mut self, task: u32, watermark: Watermark) {
        let known = (task < self.count).then_some((task, watermark));
        Cohort::of(known).into_iter().for_each(|cohort| self.hear_cohort(cohort));
    }

    /// A record shows that its sender has come this far, and is not idle.
    #[inline]
    pub(super) fn hear_record(&mut self, task: u32, time: i64) {
        let Some((cohort, len)) = self.cohorts.iter_mut().find(|(cohort, _)| cohort.has(task))
        else {
            return;
        };
        let mut watermark = Watermark { time, activity: Activity::CaughtUp };
        if *len == 1 {
            for (_, known) in cohort.slowest.drain(..) {
                watermark.activity = watermark.activity.max(known.activity);
            }
        } else if !cohort.has_idle() {
            cohort.furthest = cohort.furthest.max(time);
            return;
        }
        cohort.include(task, watermark);
    }

    #[inline]
    pub(super) fn is_any_idle(&self) -> bool {
        self.cohorts().any(Cohort::has_idle)
    }

    /// Watermarks that combine to what those of all the tasks would, each with the task that it is of.
    #[inline]
    pub(super) fn representatives(&self) -> impl Iterator<Item = (Option<u32>, Watermark)> {
        let slowest = self.cohorts().flat_map(|cohort| &cohort.slowest);
        let furthest = self.cohorts().map(|cohort| cohort.furthest).max();
        slowest
            .map(|&(task, watermark)| (Some(task), watermark))
            .chain(furthest.map(|time| (None, Watermark { time, activity: Activity::Idle })))
    }

    /// No sender that has a backlog will send anything before this time.
    #[inline]
    pub(super) fn promised(&self) -> i64 {
        let slowest = self.cohorts().flat_map(|cohort| &cohort.slowest);
        let behind = slowest.filter(|(_, watermark)| watermark.activity == Activity::Behind);
        behind.map(|(_, watermark)| watermark.time).min().unwrap_or(i64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    const TASKS: u32 = 70;

    /// All that a reader asks: the slowest that is not idle, the slowest with a backlog, the furthest.
    fn figures(all: impl Iterator<Item = Watermark>) -> (Option<i64>, i64, Option<i64>) {
        let all: Vec<_> = all.collect();
        let slowest = |least| all.iter().filter(|w| w.activity >= least).map(|w| w.time).min();
        let furthest = all.iter().map(|watermark| watermark.time).max();
        (slowest(Activity::CaughtUp), slowest(Activity::Behind).unwrap_or(i64::MAX), furthest)
    }

    fn known(senders: &Senders) -> (Option<i64>, i64, Option<i64>) {
        let known = figures(senders.representatives().map(|(_, watermark)| watermark));
        assert_eq!(senders.promised(), known.1);
        known
    }

    fn activity() -> impl Strategy<Value = Activity> {
        select(vec![Activity::Idle, Activity::CaughtUp, Activity::Behind])
    }

    proptest! {
        /// In each round the tasks are dealt anew to three instances, which announce them one after another.
        #[test]
        fn it_is_never_ahead_of_the_senders_and_exact_once_all_have_spoken(
            rounds in vec(
                (vec((0..3, 0..5i64, activity()), TASKS as usize), vec((0..TASKS, 0..5i64), 0..6)),
                1..6,
            )
        ) {
            let mut senders = Senders::unheard(TASKS);
            let mut truth = vec![Watermark::UNHEARD; TASKS as usize];
            let check = |senders: &Senders, truth: &[Watermark]| {
                let (known, truth) = (known(senders), figures(truth.iter().copied()));
                assert!(truth.0.is_none_or(|truth| known.0.is_some_and(|known| known <= truth)));
                assert!(known.1 <= truth.1 && known.2 == truth.2, "{known:?} for {truth:?}");
                assert_eq!(senders.cohorts().map(Cohort::len).sum::<u32>(), TASKS);
            };
            for (dealt, records) in rounds {
                for instance in 0..3 {
                    let held = (0..).zip(&dealt).filter(|(_, (holder, ..))| *holder == instance);
                    let cohort = Cohort::of(held.map(|(task, &(_, step, activity))| {
                        let watermark = &mut truth[task as usize];
                        *watermark = Watermark { time: watermark.time.max(0) + step, activity };
                        (task, *watermark)
                    }));
                    cohort.into_iter().for_each(|cohort| senders.hear_cohort(cohort));
                    check(&senders, &truth);
                }
                prop_assert_eq!(known(&senders), figures(truth.iter().copied()));
                prop_assert!(senders.cohorts().count() <= 3);
                for (task, step) in records {
                    let watermark = &mut truth[task as usize];
                    watermark.time += step;
                    watermark.activity = watermark.activity.max(Activity::CaughtUp);
                    senders.hear_record(task, watermark.time);
                    check(&senders, &truth);
                }
            }
        }
    }

    #[test]
    fn a_task_that_is_announced_alone_moves_with_its_records() {
        let mut senders = Senders::unheard(1);
        senders.hear_task(0, Watermark { time: 5, activity: Activity::Idle });
        senders.hear_record(0, 7);
        senders.hear_record(0, 9);
        assert_eq!(known(&senders), (Some(9), i64::MAX, Some(9)));
    }

    #[test]
    fn a_task_that_moves_holds_back_none_that_ended_as_it_left() {
        let (mut senders, at) =
            (Senders::unheard(2), |time| Watermark { time, activity: Activity::Behind });
        let here = [(0, at(90), Standing::Ended), (1, at(5), Standing::GivenUp)];
        let elsewhere = [(1, at(99), Standing::Ended)];
        for posts in [&here[..], &elsewhere] {
            cohorts_of(posts.iter().copied())
                .into_iter()
                .for_each(|cohort| senders.hear_cohort(cohort));
        }
        assert_eq!(known(&senders), (Some(90), 90, Some(99)));
    }

    #[test]
    fn tasks_that_the_stage_does_not_have_are_ignored() {
        let (mut senders, slow) = (Senders::unheard(2), Watermark::UNHEARD);
        let at = |time| Watermark { time, activity: Activity::CaughtUp };
        senders.hear_task(u32::MAX, slow);
        senders.hear_cohort(Cohort::of([(0, slow), (200, slow)]).unwrap());
        senders.hear_cohort(Cohort::of([(0, at(3)), (1, at(4))]).unwrap());
        senders.hear_record(200, 1);
        assert_eq!(known(&senders), (Some(3), i64::MAX, Some(4)));
    }
}
