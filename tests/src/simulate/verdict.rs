//! What the simulation knows that no program can, and whether the programs did right by it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::AddAssign,
    time::Duration,
};

use sea_streamer::{Message, Sequence};
use sea_streamer_tests::{
    check::{Anomaly, Contents, Streams, check},
    history::{Event, Id},
};

use crate::{
    journal::{self, Journal},
    programs::{Role, word_of},
    world::World,
};

/// Why a message left the input.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Removal {
    /// Every group was done with it, so nothing is lost.
    Processed,
    /// A group that misses it must report that.
    Trimmed,
    /// The server has no trace of it, so only a group that had read it can know.
    Erased,
}

#[derive(Default)]
pub(crate) struct Truth {
    removed: BTreeMap<Id, (Removal, u32, Sequence)>,
    causes: Vec<Cause>,
}

/// A reason for a role to report a loss, in one shard or in any.
struct Cause {
    role: Role,
    shard: Option<u32>,
    during: std::ops::RangeInclusive<Duration>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) runs: u64,
    pub(crate) faults: u64,
    pub(crate) faulty_calls: u64,
    pub(crate) receipts: u64,
    pub(crate) destroyed: u64,
    pub(crate) reports: u64,
    pub(crate) refusals: u64,
    pub(crate) dead_letters: u64,
    pub(crate) failed: u64,
}

fn id_of(message: &Message) -> Id {
    Id::of(message).expect("an ID")
}

fn contents(messages: Vec<Message>) -> Contents {
    messages.iter().map(|message| (id_of(message), message.shard(), message.sequence())).collect()
}

impl Truth {
    pub(crate) fn note_removed(&mut self, before: &[Message], after: &[Message], removal: Removal) {
        let left: BTreeSet<_> = after.iter().map(id_of).collect();
        for message in before.iter().filter(|message| !left.contains(&id_of(message))) {
            self.removed.insert(id_of(message), (removal, message.shard(), message.sequence()));
        }
    }

    pub(crate) fn allow_reports(&mut self, world: &World, roles: &[Role], shard: Option<u32>) {
        let cause = |&role| Cause { role, shard, during: world.now()..=Duration::MAX };
        self.causes.extend(roles.iter().map(cause));
    }

    /// Everything has been caught up with, so no earlier loss may be reported again.
    pub(crate) fn forbid_reports(&mut self, world: &World) {
        for cause in &mut self.causes {
            cause.during = *cause.during.start()..=world.now();
        }
    }

    pub(crate) fn judge(&self, world: &World) -> (Tally, Vec<String>) {
        journal::with(|journal| {
            let mut problems = self.false_reports(journal);
            let receipts = self.check_messages(world, journal, &mut problems);
            // A trim that is on its way while the server goes back removes what must be read again.
            let may_be_short =
                journal.has_missed_a_repartitioning && world.may_refuse.contains(&Role::Counter);
            problems.extend(miscounts(world, may_be_short));
            let destroyed = self.removed.values().filter(|(why, ..)| *why != Removal::Processed);
            let tally = Tally {
                runs: 1,
                receipts: receipts as u64,
                destroyed: destroyed.count() as u64,
                reports: journal.reports.len() as u64,
                refusals: world.refusals,
                ..Tally::default()
            };
            (tally, problems)
        })
    }

    fn false_reports(&self, journal: &Journal) -> Vec<String> {
        let unfounded = journal.reports.iter().filter(|report| {
            !self.causes.iter().any(|cause| {
                cause.role == report.role
                    && cause.during.contains(&report.at)
                    && cause.shard.is_none_or(|shard| report.shard == Some(shard))
            })
        });
        unfounded
            .map(|r| {
                format!(
                    "{:?} {} reported a loss that there was not, at {:?}",
                    r.role, r.instance, r.at
                )
            })
            .collect()
    }

    /// Whether the message was trimmed unread, and the role has reported a loss in its shard.
    fn is_reported(&self, journal: &Journal, role: Role, id: &Id) -> bool {
        let Some(&(Removal::Trimmed, shard, _)) = self.removed.get(id) else { return false };
        journal.reports.iter().any(|report| report.role == role && report.shard == Some(shard))
    }

    /// Returns the number of receipts.
    fn check_messages(
        &self,
        world: &World,
        journal: &Journal,
        problems: &mut Vec<String>,
    ) -> usize {
        let (input, output) = (&world.servers.input, &world.servers.output);
        let kept = contents(input.messages("in"));
        let is_kept: BTreeSet<_> = kept.iter().map(|(id, ..)| *id).collect();
        let gone = self.removed.iter().filter(|(id, _)| !is_kept.contains(id));
        let erased: BTreeSet<_> = gone
            .clone()
            .filter(|(_, (why, ..))| *why == Removal::Erased)
            .map(|(id, _)| *id)
            .collect();
        // All that the input has ever held, but for what its server has erased.
        let mut all: Contents =
            gone.map(|(&id, &(_, shard, sequence))| (id, shard, sequence)).chain(kept).collect();
        all.retain(|(id, ..)| !erased.contains(id));
        all.sort_by_key(|&(_, shard, sequence)| (shard, sequence));

        let delivered = journal.events.iter().filter_map(|event| match event {
            Event::Deliver(id) => Some(*id),
            _ => None,
        });
        let ids =
            |contents: &Contents| contents.iter().map(|(id, ..)| *id).collect::<BTreeSet<_>>();
        let (relayed, seen) = (contents(output.messages("out")), contents(output.messages("seen")));
        let mut excused = BTreeMap::<Role, BTreeSet<Id>>::new();
        for (role, processed) in [
            (Role::Reader, delivered.collect()),
            (Role::Worker, journal.worked.iter().copied().collect()),
            (Role::Copier, ids(&contents(world.servers.safe.messages("copy")))),
            (Role::Relay, ids(&relayed)),
            (Role::Counter, ids(&seen)),
        ] {
            let missed = all.iter().filter(|(id, ..)| !processed.contains(id));
            let (reported, silent): (Vec<&(_, _, _)>, Vec<_>) =
                missed.partition(|(id, ..)| self.is_reported(journal, role, id));
            if let Some((id, ..)) = silent.first() {
                problems.push(format!(
                    "the {} missed {} message(s) in silence, such as {id}",
                    role.group(),
                    silent.len()
                ));
            }
            excused.insert(role, reported.into_iter().map(|(id, ..)| *id).collect());
        }

        // The checker knows nothing of destroyed data, so it is shown only what had to be processed. An
        // erased message stays in the output, because no exactly-once application may keep one.
        let joint = ["left", "right"].map(|stream| contents(input.messages(stream)));
        let mut receipts = 0;
        for (role, output) in [(Role::Relay, relayed), (Role::Counter, seen)] {
            let is_excused =
                |id: &Id| excused[&role].contains(id) || excused[&Role::Reader].contains(id);
            // What was erased and is back, by a retry or from a backup, may have moved and come twice.
            let has_moved =
                |id: &Id| self.removed.get(id).is_some_and(|(why, ..)| *why == Removal::Erased);
            let mut events = journal.events.clone();
            events.retain(|event| match event {
                Event::Send(_) | Event::Begin(_) | Event::Commit(_) => true,
                Event::Receipt(id, ..)
                | Event::Abort(id)
                | Event::Deliver(id)
                | Event::StorePosition(id) => !is_excused(id) && !has_moved(id),
            });
            let mut streams = Streams { input: all.clone(), output, joint: joint.clone() };
            for contents in [&mut streams.input, &mut streams.output] {
                contents.retain(|(id, ..)| !is_excused(id));
            }
            let mut verdict = check(&events, &streams);
            if let Some(undelivered) = verdict.anomalies.get_mut(&Anomaly::Undelivered) {
                undelivered.retain(|id| !has_moved(id));
            }
            // A member that was frozen can still deliver what the next owner has reported as lost.
            if let Some(reordered) = verdict.anomalies.get_mut(&Anomaly::Reordered) {
                reordered.retain(|id| !self.is_reported(journal, Role::Reader, id));
            }
            for (anomaly, ids) in verdict.anomalies.iter().filter(|(_, ids)| !ids.is_empty()) {
                problems.push(format!(
                    "{anomaly:?}, with the {}: {} message(s), such as {}",
                    role.group(),
                    ids.len(),
                    ids[0]
                ));
            }
            receipts = receipts.max(verdict.confirmed);
        }
        receipts
    }
}

/// Each word's counts must be 1, 2, 3 and so on, up to the number of its messages that the topology saw.
fn miscounts(world: &World, may_be_short: bool) -> Vec<String> {
    let mut words = BTreeMap::<String, (u64, Vec<u64>)>::new();
    for message in world.servers.output.messages("seen") {
        words.entry(word_of(id_of(&message))).or_default().0 += 1;
    }
    for message in world.servers.output.messages("counts") {
        let word = String::from_utf8_lossy(message.key().unwrap_or_default()).into_owned();
        let count = message.text().ok().and_then(|count| count.parse().ok());
        words.entry(word).or_default().1.push(count.unwrap_or(0));
    }
    let wrong = words.into_iter().filter(|(_, (seen, counts))| {
        let last = if may_be_short { (counts.len() as u64).min(*seen) } else { *seen };
        !counts.iter().copied().eq(1..=last)
    });
    wrong
        .take(1)
        .map(|(word, (seen, counts))| {
            format!("{word} came {seen} times, and was counted {counts:?}")
        })
        .collect()
}

impl Tally {
    pub(crate) const COLUMNS: [&str; 9] = [
        "Seeds",
        "Faults",
        "Faulty calls",
        "Receipts",
        "Destroyed",
        "Losses reported",
        "Refusals",
        "Dead letters",
        "Failed seeds",
    ];

    fn cells(&mut self) -> [&mut u64; 9] {
        let Self {
            runs,
            faults,
            faulty_calls,
            receipts,
            destroyed,
            reports,
            refusals,
            dead_letters,
            failed,
        } = self;
        [runs, faults, faulty_calls, receipts, destroyed, reports, refusals, dead_letters, failed]
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, mut other: Self) {
        self.cells().into_iter().zip(other.cells()).for_each(|(sum, cell)| *sum += *cell);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&{ *self }.cells().map(|cell| cell.to_string()).join(" | "))
    }
}
