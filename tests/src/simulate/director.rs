//! One run: warm up, inflict faults, let everything settle, and check.

use std::{fs, path::Path, sync::atomic::Ordering::Relaxed, time::Duration};

use sea_streamer::{Message, ShardId};
use sea_streamer_testkit::sim::{Backup, Clock, Server};
use sea_streamer_tests::ledger::LONG_RESULT;

use crate::{
    journal::note,
    life,
    programs::{Role, Style},
    verdict::{Removal, Tally, Truth},
    world::{Servers, World},
};

const FAULTS_PER_RUN: u64 = 32;
/// How long programs may take to catch up once nothing is in their way.
const PATIENCE: Duration = Duration::from_secs(90);

/// Which data can be destroyed, beside the faults that every run has. Keeping these apart lets the check
/// say exactly which reports of a loss are due, and which are false.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scenario {
    /// Only what has been processed is trimmed.
    Outages,
    /// Unread messages are trimmed too.
    Retention,
    /// The input is replaced or truncated, or its server goes back to a backup.
    InputLoss,
    /// The server with the output and the state goes back to a backup, or is flushed.
    OutputLoss,
    /// One server has everything, and goes back to a backup.
    Rollback,
    /// Nothing is destroyed. A topology meets bad records, deployments and more shards.
    Years,
}

impl Scenario {
    pub(crate) fn of(seed: u64) -> Self {
        use Scenario::*;
        [Outages, Retention, InputLoss, OutputLoss, Rollback, Years][(seed % 6) as usize]
    }

    /// Whether the input only ever grows at its end.
    fn keeps_its_input(self) -> bool {
        !matches!(self, Self::InputLoss | Self::Rollback)
    }
}

struct Director {
    world: World,
    scenario: Scenario,
    truth: Truth,
    backup: Option<Backup>,
    backed_up: Duration,
}

pub(crate) fn run(seed: u64) -> (Tally, Vec<String>) {
    let (clock, scenario) = (Clock::start(seed), Scenario::of(seed));
    let input = Server::new(fastrand::bool());
    let output =
        if scenario == Scenario::Rollback { input.clone() } else { Server::new(fastrand::bool()) };
    let style = Style {
        shards: fastrand::u32(1..=4),
        has_transactor: scenario.keeps_its_input() && scenario != Scenario::Years,
        minds_order: fastrand::bool(),
        version: (scenario == Scenario::Years).then_some(1),
    };
    note(format_args!("seed {seed}: {scenario:?}, {style:?}"));
    let world = World::new(clock, Servers { input, output, safe: Server::new(false) }, style);
    let mut director = Director {
        world,
        scenario,
        truth: Truth::default(),
        backup: None,
        backed_up: Duration::ZERO,
    };
    let directed =
        if scenario == Scenario::Years { director.direct_a_life() } else { director.direct() };
    if let Err(stuck) = directed {
        director.world.problems.push(format!("waited in vain for {stuck}"));
    }
    let Director { mut world, truth, .. } = director;
    world.slots.clear();
    let (mut tally, mut problems) =
        if scenario == Scenario::Years { life::judge(&world) } else { truth.judge(&world) };
    (tally.faults, tally.faulty_calls) = (FAULTS_PER_RUN, world.weather.faulty_calls.load(Relaxed));
    problems.append(&mut world.problems);
    (tally, problems)
}

fn millis(range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

fn has_position(world: &World, test: impl Fn(&ShardId, u64) -> bool) -> bool {
    let is_there = |shard: &ShardId, role: Role| {
        let position = world.servers.input.position(shard, &role.group());
        position.is_some_and(|position| test(shard, position.next.parts().0))
    };
    world.input_shards().iter().all(|shard| Role::READING.iter().all(|&role| is_there(shard, role)))
}

fn number(message: &Message) -> u64 {
    message.sequence().parts().0
}

/// Turns one word into another wherever the files in or below `path` have it.
fn misspell(path: &Path) {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.for_each(|entry| misspell(&entry.expect("an entry").path()));
    }
    let Ok(mut bytes) = fs::read(path) else { return };
    for place in memchr::memmem::find_iter(&bytes, "word2").collect::<Vec<_>>() {
        bytes[place + 4] = b'3';
    }
    fs::write(path, bytes).expect("a file");
}

impl Director {
    fn wait_for(
        &mut self,
        what: &'static str,
        condition: impl Fn(&World) -> bool,
    ) -> Result<(), &'static str> {
        self.world.run_until(PATIENCE, condition).then_some(()).ok_or(what)
    }

    fn direct(&mut self) -> Result<(), &'static str> {
        // A group cannot miss what was removed before it had a position.
        self.wait_for("the groups to start", |world| has_position(world, |_, _| true))?;
        self.world.weather.per_thousand.store(fastrand::u32(..40), Relaxed);
        for _ in 0..FAULTS_PER_RUN {
            self.world.run_until(millis(0..1500), |_| false);
            while !self.inflict() {}
        }

        note("the faults end, and the writers are told to stop");
        self.world.weather.per_thousand.store(0, Relaxed);
        let is_writer = |role| matches!(role, Role::Producer | Role::Transactor);
        self.stop(is_writer)?;
        if self.scenario.keeps_its_input() {
            let is_at_end = |world: &World| {
                has_position(world, |shard, at| at == world.servers.input.end(shard))
            };
            self.wait_for("the groups to catch up", is_at_end)?;
        }
        self.stop(|_| true)?;
        self.run_to_the_end()?;
        if matches!(self.scenario, Scenario::Outages | Scenario::Retention) {
            note("the input is trimmed to its end");
            self.truth.forbid_reports(&self.world);
            self.change_input(Removal::Processed, |input, shards| {
                shards.iter().for_each(|shard| input.trim(shard, u64::MAX));
            });
            self.run_to_the_end()?;
        }
        Ok(())
    }

    fn direct_a_life(&mut self) -> Result<(), &'static str> {
        self.world.servers.output.refuse_payloads_from(LONG_RESULT);
        self.wait_for("the first result", |world| {
            !world.servers.output.messages("accounts").is_empty()
        })?;
        self.world.weather.per_thousand.store(fastrand::u32(..40), Relaxed);
        let growths = [fastrand::u64(..FAULTS_PER_RUN / 2), fastrand::u64(..2 * FAULTS_PER_RUN)];
        for step in 0..FAULTS_PER_RUN {
            // A split takes its time, and should sometimes get to its end among the faults.
            self.world.run_until(millis(0..5000), |_| false);
            if growths.contains(&step) {
                life::grow(&mut self.world);
            } else if fastrand::u8(..5) == 0 || !self.strike_a_program() {
                life::deploy(&mut self.world);
            }
        }
        note("the faults end, and the writers are told to stop");
        self.world.weather.per_thousand.store(0, Relaxed);
        self.stop(|role| role == Role::Producer)?;
        if fastrand::bool() {
            self.wait_for("the ledger to catch up", life::is_caught_up)?;
        }
        self.stop(|_| true)?;
        self.run_to_the_end()
    }

    fn stop(&mut self, roles: impl Fn(Role) -> bool) -> Result<(), &'static str> {
        self.wait_for("a reset", |world| !world.is_resetting())?;
        let deadline = self.world.now() + PATIENCE;
        // A refusal on the way has the operator start a role again.
        while self
            .world
            .slots
            .iter()
            .any(|s| roles(s.role) && (s.instance.is_some() || s.starts_at.is_some()))
        {
            for slot in self.world.slots.iter_mut().filter(|slot| roles(slot.role)) {
                slot.starts_at = None;
                slot.instance.iter().for_each(|instance| instance.stop.cancel());
            }
            self.world.run_until(Clock::TICK, |_| false);
            if self.world.now() >= deadline {
                return Err("the programs to stop");
            }
        }
        Ok(())
    }

    /// Runs every reading program with `until=end`, again and again until it succeeds.
    fn run_to_the_end(&mut self) -> Result<(), &'static str> {
        note("the programs run to the end of their input");
        self.world.is_finishing = true;
        for slot in &mut self.world.slots {
            slot.starts_at = (slot.role == Role::Ledger || Role::READING.contains(&slot.role))
                .then_some(Duration::ZERO);
        }
        self.wait_for("the programs to finish", |world| {
            world.slots.iter().all(|s| s.starts_at.is_none())
        })
    }

    /// Returns false if the fault that was drawn cannot happen now.
    fn inflict(&mut self) -> bool {
        match fastrand::u8(..10) {
            0..6 => self.strike_a_program(),
            6 => {
                note("the input's server forgets its leases");
                self.world.servers.input.drop_leases();
                true
            }
            _ => !self.world.is_resetting() && self.strike_the_data(),
        }
    }

    fn strike_a_program(&mut self) -> bool {
        let now = self.world.now();
        // Topologies have the most that can go wrong.
        let places = 0..self.world.slots.len();
        let counters = places.clone().filter(|&place| self.world.slots[place].role.is_topology());
        let place = fastrand::choice(Vec::from_iter(places.chain(counters))).expect("a program");
        let slot = &mut self.world.slots[place];
        let Some(instance) = &mut slot.instance else { return false };
        let (victim, outage) = (format!("{:?} {}", slot.role, instance.number), millis(200..6000));
        if instance.frozen_until > now || instance.cut_until.is_some() {
            return false;
        }
        if slot.role.is_topology() && fastrand::u8(..5) == 0 {
            note(format_args!("a word in the local state of {victim} is misspelt"));
            slot.is_damaged = true;
            misspell(&slot.disk);
        }
        match fastrand::u8(..5) {
            0 => {
                note(format_args!("{victim} is frozen for {outage:?}"));
                instance.frozen_until = now + outage;
            }
            1 => {
                let hangs = fastrand::bool();
                note(format_args!("{victim} is cut off for {outage:?}; its calls hang: {hangs}"));
                instance.network.cut(hangs);
                instance.cut_until = Some(now + outage);
            }
            2 => {
                note(format_args!("{victim} is told to stop"));
                instance.stop.cancel();
            }
            _ => {
                note(format_args!("{victim} is killed, and stays down for {outage:?}"));
                (slot.instance, slot.starts_at) = (None, Some(now + outage));
                if slot.role.is_topology() && fastrand::u8(..4) == 0 {
                    note("its disk is lost");
                    _ = fs::remove_dir_all(&slot.disk);
                }
            }
        }
        true
    }

    fn strike_the_data(&mut self) -> bool {
        let shard = fastrand::choice(self.world.input_shards()).expect("a shard");
        let (input, output) = (self.world.servers.input.clone(), self.world.servers.output.clone());
        let (end, shards) = (input.end(&shard), self.world.style.shards);
        match (self.scenario, fastrand::u8(..6)) {
            (Scenario::Outages, _) | (Scenario::Retention, 0..3) => {
                let before = self.processed_up_to(&shard);
                note(format_args!("{shard} is trimmed to {before}, which all have processed"));
                self.change_input(Removal::Processed, |input, _| input.trim(&shard, before));
            }
            (Scenario::Retention, _) => {
                let before = end.saturating_sub(fastrand::u64(..8));
                note(format_args!("{shard} is trimmed to {before}"));
                self.truth.allow_reports(&self.world, &Role::READING, Some(shard.index()));
                self.change_input(Removal::Trimmed, |input, _| input.trim(&shard, before));
            }
            (Scenario::InputLoss, 0) => {
                note("the input is replaced");
                self.destroy_input(|input, _| input.replace("in", shards));
            }
            (Scenario::InputLoss, 1) => {
                let from = end.saturating_sub(fastrand::u64(1..8));
                note(format_args!("{shard} is truncated at {from}"));
                self.destroy_input(|input, _| input.truncate(&shard, from));
            }
            (Scenario::OutputLoss, 0) => {
                note("the output's server is flushed");
                self.destroy_output(Backup::default());
            }
            (scenario, _) => match self.backup.take() {
                None => {
                    let server = if scenario == Scenario::OutputLoss { &output } else { &input };
                    self.backup = Some(server.back_up());
                    self.backed_up = self.world.now();
                    note("a backup is made");
                    return false;
                }
                Some(backup) if self.backed_up == self.world.now() => {
                    self.backup = Some(backup);
                    return false;
                }
                Some(backup) => {
                    note("the backup is restored");
                    if scenario == Scenario::OutputLoss {
                        self.destroy_output(backup);
                    } else {
                        self.destroy_input(|input, _| input.restore(backup));
                    }
                }
            },
        }
        true
    }

    /// The sequence after the last message that every group is done with.
    fn processed_up_to(&self, shard: &ShardId) -> u64 {
        let input = &self.world.servers.input;
        let positions = Role::READING.map(|role| input.position(shard, &role.group()));
        let slowest =
            positions.iter().map(|at| at.map_or(0, |at| at.next.parts().0)).min().unwrap_or(0);
        let messages =
            input.messages("in").into_iter().filter(|message| message.shard_id() == shard);
        messages
            .map(|message| number(&message) + 1)
            .filter(|&next| next <= slowest)
            .max()
            .unwrap_or(0)
    }

    fn change_input(&mut self, removal: Removal, change: impl FnOnce(&Server, &[ShardId])) {
        let input = &self.world.servers.input;
        let before = input.messages("in");
        change(input, &self.world.input_shards());
        self.truth.note_removed(&before, &input.messages("in"), removal);
    }

    fn destroy_input(&mut self, change: impl FnOnce(&Server, &[ShardId])) {
        self.truth.allow_reports(&self.world, &Role::READING, None);
        self.world.may_refuse.extend([Role::Relay, Role::Counter]);
        self.change_input(Removal::Erased, change);
    }

    /// A relay can go on from any checkpoint that is left. A topology's repartitioning goes back too.
    fn destroy_output(&mut self, backup: Backup) {
        let has_checkpoint = |shard: &ShardId| {
            backup.has_committed(&Role::Relay.group(), &format!("in/{}", shard.index()))
        };
        if !self.world.input_shards().iter().all(has_checkpoint) {
            self.world.may_refuse.insert(Role::Relay);
        }
        self.world.may_refuse.insert(Role::Counter);
        self.truth.allow_reports(&self.world, &[Role::Counter], None);
        self.world.servers.output.restore(backup);
    }
}
