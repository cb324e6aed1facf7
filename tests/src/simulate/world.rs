//! The servers and the running programs, and a supervisor's and an operator's part in keeping them going.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use sea_streamer::{
    CancellationToken, Error, ErrorKind, Health, Registry, Result, ShardId, StreamUrl,
};
use sea_streamer_testkit::{
    Faults,
    sim::{Clock, Host, Server},
};
use tempfile::TempDir;

use crate::{
    journal,
    network::{Network, Weather},
    programs::{Program, Role, Style},
};

#[derive(Clone)]
pub(crate) struct Servers {
    pub(crate) input: Server,
    /// It may be the same as the input's.
    pub(crate) output: Server,
    /// Never loses anything.
    pub(crate) safe: Server,
}

/// A machine, on which one program is started again whenever it has ended.
pub(crate) struct Slot {
    pub(crate) role: Role,
    pub(crate) disk: PathBuf,
    pub(crate) is_damaged: bool,
    pub(crate) instance: Option<Instance>,
    /// `None` while it is to stay down.
    pub(crate) starts_at: Option<Duration>,
}

pub(crate) struct Instance {
    host: Host<Result<()>>,
    pub(crate) number: u32,
    pub(crate) version: Option<u8>,
    pub(crate) network: Network,
    pub(crate) stop: CancellationToken,
    pub(crate) frozen_until: Duration,
    pub(crate) cut_until: Option<Duration>,
    health: Health,
    pub(crate) was_ready: bool,
}

pub(crate) struct World {
    /// First, so that the programs are dropped while there still is a clock.
    pub(crate) slots: Vec<Slot>,
    resets: Vec<(Role, Host<Result<()>>)>,
    pub(crate) clock: Clock,
    pub(crate) servers: Servers,
    pub(crate) style: Style,
    pub(crate) weather: Arc<Weather>,
    /// From now on, programs run to the end of their input.
    pub(crate) is_finishing: bool,
    /// The roles that have a cause to refuse to go on.
    pub(crate) may_refuse: BTreeSet<Role>,
    pub(crate) refusals: u64,
    pub(crate) problems: Vec<String>,
    started: u32,
    _disks: TempDir,
}

impl Servers {
    fn registry(&self, faults: Faults) -> Registry {
        let servers = self.clone();
        Registry::empty().register("sim", move |url: StreamUrl| {
            let server = match url.hosts()[0].name() {
                "input" => &servers.input,
                "output" => &servers.output,
                _ => &servers.safe,
            };
            std::future::ready(server.connect(url).map(|streamer| faults.wrap(&streamer)))
        })
    }
}

impl World {
    pub(crate) fn new(clock: Clock, servers: Servers, style: Style) -> Self {
        let disks = TempDir::new().expect("a directory");
        journal::hide(disks.path());
        let mut roles = vec![Role::Producer; 2];
        if style.version.is_some() {
            roles.extend([Role::Ledger; 3]);
        } else {
            roles.push(Role::Counter);
            roles.extend(Role::READING.iter().flat_map(|&role| [role, role]));
        }
        roles.extend(style.has_transactor.then_some(Role::Transactor));
        let slot = |(place, role): (usize, Role)| Slot {
            role,
            disk: disks.path().join(place.to_string()),
            is_damaged: false,
            instance: None,
            starts_at: Some(Duration::from_millis(fastrand::u64(..500))),
        };
        for stream in ["in", "left", "right"] {
            servers.input.replace(stream, style.shards);
        }
        Self {
            slots: roles.into_iter().enumerate().map(slot).collect(),
            resets: Vec::new(),
            clock,
            servers,
            style,
            weather: Arc::default(),
            is_finishing: false,
            may_refuse: BTreeSet::new(),
            refusals: 0,
            problems: Vec::new(),
            started: 0,
            _disks: disks,
        }
    }

    pub(crate) fn now(&self) -> Duration {
        self.clock.elapsed()
    }

    pub(crate) fn input_shards(&self) -> Vec<ShardId> {
        (0..self.style.shards).map(|index| ShardId::new("in", index)).collect()
    }

    pub(crate) fn is_resetting(&self) -> bool {
        !self.resets.is_empty()
    }

    /// Returns whether `condition` came to hold within `patience`.
    pub(crate) fn run_until(
        &mut self,
        patience: Duration,
        condition: impl Fn(&Self) -> bool,
    ) -> bool {
        let deadline = self.now() + patience;
        while !condition(self) && self.now() < deadline {
            self.tick();
        }
        condition(self)
    }

    fn tick(&mut self) {
        self.clock.tick();
        let mut order: Vec<_> = (0..self.slots.len()).collect();
        fastrand::shuffle(&mut order);
        order.into_iter().for_each(|place| self.step(place));
        self.step_resets();
        journal::set_scene(self.now(), None);
    }

    fn program(&mut self, role: Role, disk: PathBuf, faults: Faults) -> Program {
        self.started += 1;
        Program {
            role,
            number: self.started,
            style: self.style,
            is_finite: self.is_finishing,
            registry: self.servers.registry(faults),
            disk,
            health: Health::new(),
            stop: CancellationToken::new(),
        }
    }

    fn step(&mut self, place: usize) {
        let (now, role) = (self.now(), self.slots[place].role);
        let is_reset = self.resets.iter().any(|(reset, _)| *reset == role);
        let Slot { instance, starts_at, disk, .. } = &self.slots[place];
        if instance.is_none() && !is_reset && starts_at.is_some_and(|at| at <= now) {
            let network = Network::new(self.weather.clone());
            let program = self.program(role, disk.clone(), network.faults.clone());
            journal::set_scene(now, Some((role, program.number)));
            journal::note(format_args!("starts on machine {place}"));
            self.slots[place].instance = Some(Instance {
                number: program.number,
                version: program.style.version,
                network,
                stop: program.stop.clone(),
                health: program.health.clone(),
                host: Host::new(&self.clock, program.run()),
                frozen_until: now,
                cut_until: None,
                was_ready: false,
            });
            return;
        }
        let Some(instance) = &mut self.slots[place].instance else { return };
        if now < instance.frozen_until {
            return;
        }
        journal::set_scene(now, Some((role, instance.number)));
        if instance.cut_until.take_if(|until| *until <= now).is_some() {
            instance.network.mend();
        }
        match instance.host.step(&self.clock) {
            None => {
                instance.was_ready =
                    instance.was_ready || instance.host.look(|| instance.health.is_ready())
            }
            Some(result) => {
                journal::note(format_args!("ends with {result:?}"));
                self.after_end(place, result);
            }
        }
    }

    fn after_end(&mut self, place: usize, result: Result<()>) {
        let (now, slot) = (self.now(), &mut self.slots[place]);
        let Some(Instance { number, version, stop, was_ready, .. }) = slot.instance.take() else {
            return;
        };
        let role = slot.role;
        slot.starts_at = slot.starts_at.map(|_| now + Duration::from_millis(fastrand::u64(..1000)));
        let has_reported =
            journal::with(|journal| journal.reports.iter().any(|r| r.instance == number));
        let mut problem = |what: String| self.problems.push(format!("{role:?} {number} {what}"));
        match result {
            Ok(()) if has_reported && !matches!(role, Role::Reader | Role::Worker) => {
                problem("met a loss, and ended as if all were well".into());
            }
            Ok(()) if self.is_finishing => slot.starts_at = None,
            Ok(()) if stop.is_cancelled() => {}
            Ok(()) => problem("ended by itself".into()),
            Err(error)
                if version == Some(1) && version != self.style.version && is_outdated(&error) =>
            {
                self.refusals += 1
            }
            Err(error) if is_refusal(&error) && role != Role::Ledger => {
                self.refusals += 1;
                if !self.may_refuse.contains(&role) {
                    problem(format!("refused without a cause: {error}"));
                }
                self.begin_reset(role);
            }
            Err(error) if error.kind() == ErrorKind::DataLoss && has_reported => {}
            Err(error)
                if slot.is_damaged && error.to_string().contains("starting again rebuilds") => {}
            // A program that is starting or stopping may give up on a server, and one that is running may not.
            Err(error) if is_passing(&error) && (!was_ready || stop.is_cancelled()) => {}
            // Its server has lost the streams that it made there, which the next start makes again.
            Err(error)
                if error.kind() == ErrorKind::NotFound && self.may_refuse.contains(&role) => {}
            Err(error) => {
                problem(format!("failed: {error:?}"));
                slot.starts_at = None;
            }
        }
    }

    /// Stops all instances of an application, and resets it as soon as their leases allow.
    fn begin_reset(&mut self, role: Role) {
        for slot in self.slots.iter_mut().filter(|slot| slot.role == role) {
            (slot.instance, slot.starts_at) = (None, Some(Duration::ZERO));
        }
        let program = self.program(role, PathBuf::new(), Faults::new());
        let reset = async move {
            loop {
                match program.reset().await {
                    Err(error) if error.kind() == ErrorKind::GroupInUse => {
                        tokio::time::sleep(Duration::from_millis(200)).await;
                    }
                    result => return result,
                }
            }
        };
        self.resets.push((role, Host::new(&self.clock, reset)));
    }

    /// The output is written anew from the beginning, so the operator clears it.
    fn step_resets(&mut self) {
        journal::set_scene(self.now(), None);
        self.resets.retain_mut(|(role, host)| {
            let Some(result) = host.step(&self.clock) else { return true };
            journal::note(format_args!("the {} are reset: {result:?}", role.group()));
            self.problems.extend(result.err().map(|error| format!("a reset failed: {error:?}")));
            role.exact_outputs().iter().for_each(|stream| self.servers.output.replace(stream, 1));
            false
        });
    }
}

/// The operator reads the error, as a person would.
fn is_refusal(error: &Error) -> bool {
    error.to_string().contains("reset the application")
}

fn is_outdated(error: &Error) -> bool {
    ["a later deployment", "has been migrated"]
        .iter()
        .any(|words| error.to_string().contains(words))
}

fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown)
}
