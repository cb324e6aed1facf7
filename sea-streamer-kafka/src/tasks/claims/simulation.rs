//! The real protocol on a model of Kafka, where a seed decides each delay, failure and compaction.
//!
//! Each task's state is a counter. A holder reads it once and then adds to what it has read, so a commit
//! by any but the latest holder shows as a counter that is not what the committer expects.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::*;

const SEEDS: u64 = 400;
const TASKS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Open,
    Committed,
    Aborted,
}

#[derive(Default)]
struct World {
    random: fastrand::Rng,
    /// Each entry has the session that wrote it.
    log: BTreeMap<u64, (Entry, String, Outcome)>,
    end: u64,
    names: u64,
    fenced: HashSet<String>,
    counters: HashMap<String, u64>,
    /// Every holder that each task has been claimed for, in the order of the log.
    holders: HashMap<String, Vec<String>>,
    stale_commits: u64,
    false_refusals: u64,
    commits_after_renewal: u64,
}

impl World {
    fn decide(&mut self, session: &str, outcome: Outcome) {
        let open =
            self.log.values_mut().filter(|(_, by, is)| by == session && *is == Outcome::Open);
        open.for_each(|(_, _, is)| *is = outcome);
    }

    /// As the log cleaner would if it kept no tombstone at all.
    fn compact(&mut self) {
        let open = self.log.iter().find(|(_, (_, _, outcome))| *outcome == Outcome::Open);
        let dirty = self.log.split_off(&open.map_or(self.end, |(offset, _)| *offset));
        self.log.retain(|_, (_, _, outcome)| *outcome == Outcome::Committed);
        let last: HashMap<_, _> =
            self.log.iter().map(|(offset, (entry, ..))| (entry.encode().0, *offset)).collect();
        self.log.retain(|offset, (entry, ..)| {
            let (key, value) = entry.encode();
            last[&key] == *offset && value.is_some()
        });
        self.log.extend(dirty);
    }

    fn name(&mut self) -> String {
        self.names += 1;
        self.names.to_string()
    }
}

#[derive(Clone)]
struct Model {
    world: Arc<Mutex<World>>,
    session: String,
    /// Shows that the simulation can fail.
    skips_fences: bool,
}

impl Model {
    fn chance(&self, one_in: u32) -> bool {
        self.world.lock().random.u32(..one_in) == 0
    }

    async fn pause(&self) {
        let longest = if self.chance(20) { 2000 } else { 10 };
        let millis = self.world.lock().random.u64(..longest);
        sleep(Duration::from_millis(millis)).await;
        if self.chance(10) {
            self.world.lock().compact();
        }
    }

    async fn request(&self) -> Result<()> {
        self.pause().await;
        if self.chance(40) { Err(self.error(ErrorKind::Unavailable, "cut")) } else { Ok(()) }
    }

    fn unless_fenced<T>(&self, effect: impl FnOnce(&mut World) -> T) -> Result<T> {
        let mut world = self.world.lock();
        if world.fenced.contains(&self.session) {
            Err(self.fenced())
        } else {
            Ok(effect(&mut world))
        }
    }

    /// The request that ends a transaction may arrive long after its sender has given up on it.
    async fn end(&self, effect: impl FnOnce(&mut World) + Send + 'static) -> Result<()> {
        let late = self.clone();
        let arrival = tokio::spawn(async move {
            late.pause().await;
            late.unless_fenced(effect)
        });
        if self.chance(15) {
            return Err(self.error(ErrorKind::OutcomeUnknown, "no answer"));
        }
        let result = arrival.await.unwrap();
        self.pause().await;
        result
    }
}

#[async_trait]
impl Cluster for Model {
    /// The counters that the committer expects.
    type Work = Vec<(String, u64)>;
    type Done = ();

    async fn generation(&mut self) -> Result<u64> {
        Ok(0)
    }

    async fn begin(&mut self) -> Result<String> {
        self.request().await?;
        self.session = self.world.lock().name();
        Ok(self.session.clone())
    }

    async fn fence(&mut self, session: &str) -> Result<()> {
        self.request().await?;
        if !self.skips_fences {
            let mut world = self.world.lock();
            world.fenced.insert(session.to_owned());
            world.decide(session, Outcome::Aborted);
        }
        self.request().await
    }

    async fn append(&mut self, entries: &[Entry]) -> Result<u64> {
        let mut end = 0;
        for entry in entries {
            self.request().await?;
            end = self.unless_fenced(|world| {
                if let Entry::Holder { task, holder } = entry {
                    world.holders.entry(task.clone()).or_default().push(holder.clone());
                }
                world.log.insert(world.end, (entry.clone(), self.session.clone(), Outcome::Open));
                world.end += 1;
                world.end
            })?;
        }
        let session = self.session.clone();
        self.end(move |world| world.decide(&session, Outcome::Committed)).await.map(|()| end)
    }

    async fn read(&mut self, mut ledger: Ledger, _: u64) -> Result<Ledger> {
        loop {
            self.request().await?;
            let world = self.world.lock();
            let page: Vec<_> = world.log.range(ledger.next..).take(8).collect();
            if page.is_empty() {
                return Ok(ledger);
            }
            page.into_iter().for_each(|(offset, (entry, ..))| ledger.add(*offset, entry.clone()));
        }
    }

    async fn commit(&mut self, work: &Self::Work) -> Result<(), Failed> {
        self.request().await?;
        let work = work.clone();
        let add = move |world: &mut World| {
            for (task, expected) in work {
                let counter = world.counters.entry(task).or_default();
                world.stale_commits += u64::from(*counter != expected);
                *counter += 1;
            }
        };
        Ok(self.end(add).await?)
    }

    fn error(&self, kind: ErrorKind, message: &str) -> Error {
        Error::new(kind, message)
    }

    fn fenced(&self) -> Error {
        Error::new(ErrorKind::Fenced, "fenced")
    }
}

/// Opens, commits and releases tasks at random, with no group to keep it from anybody's.
async fn instance(model: Model) {
    let world = model.world.clone();
    let mut claims = Claims::new(model.clone());
    // With each task's counter, and the session that opened it.
    let mut open = BTreeMap::<String, (Claim, u64, String)>::new();
    for _ in 0..40 {
        let tasks = (0..TASKS).filter(|_| model.chance(2)).map(|task| task.to_string());
        let tasks: Vec<_> = tasks.collect();
        let action = world.lock().random.u32(..20);
        match action {
            0 => (claims, open) = (Claims::new(model.clone()), BTreeMap::new()),
            1..=2 => {
                for (claim, ..) in tasks.iter().filter_map(|task| open.remove(task)) {
                    claims.release(&claim);
                }
                _ = claims.flush().await;
            }
            3..=6 => {
                let wanted =
                    Vec::from_iter(tasks.into_iter().map(|task| (task, world.lock().name())));
                let is_claimed = !wanted.is_empty() && claims.claim(&wanted).await.is_ok();
                model.pause().await;
                for (task, holder) in wanted {
                    let counter = world.lock().counters.get(&task).copied().unwrap_or(0);
                    let claim = Claim { task: task.clone(), holder, revision: 0 };
                    if is_claimed {
                        open.insert(task, (claim, counter, claims.cluster.session.clone()));
                    } else {
                        open.remove(&task);
                        claims.release(&claim);
                    }
                }
            }
            _ => commit(&mut claims, &mut open, tasks).await,
        }
    }
}

async fn commit(
    claims: &mut Claims<Model>,
    open: &mut BTreeMap<String, (Claim, u64, String)>,
    mut tasks: Vec<String>,
) {
    tasks.retain(|task| open.contains_key(task));
    let ours: Vec<_> = tasks.iter().map(|task| open[task].0.clone()).collect();
    let work = tasks.iter().map(|task| (task.clone(), open[task].1)).collect();
    let result = claims.commit(&ours, &work).await.map_err(|error| error.kind());
    let mut world = claims.cluster.world.lock();
    let is_latest = |claim: &Claim| world.holders[&claim.task].last() == Some(&claim.holder);
    match result {
        Ok(()) => {
            for (_, (_, counter, session)) in
                open.iter_mut().filter(|(task, _)| tasks.contains(task))
            {
                *counter += 1;
                world.commits_after_renewal += u64::from(*session != claims.cluster.session);
            }
        }
        Err(ErrorKind::Fenced) if ours.iter().all(is_latest) => world.false_refusals += 1,
        Err(ErrorKind::OutcomeUnknown) => open.retain(|task, _| !tasks.contains(task)),
        Err(_) => {}
    }
}

fn simulate(seed: u64, skips_fences: bool) -> World {
    let world = World { random: fastrand::Rng::with_seed(seed), ..World::default() };
    let model = Model { world: Arc::new(world.into()), session: String::new(), skips_fences };
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let instances = (0..2 + seed % 3).map(|_| instance(model.clone()));
        tokio::task::JoinSet::from_iter(instances).join_all().await;
    });
    std::mem::take(&mut *model.world.lock())
}

#[test]
fn only_a_tasks_latest_holder_commits_and_it_is_never_told_that_it_is_fenced() {
    let mut commits_after_renewal = 0;
    for seed in 0..SEEDS {
        let world = simulate(seed, false);
        assert_eq!((world.stale_commits, world.false_refusals), (0, 0), "seed {seed}");
        commits_after_renewal += world.commits_after_renewal;
    }
    assert!(commits_after_renewal > SEEDS);
}

#[test]
fn the_simulation_notices_a_missing_fence() {
    assert!((0..20).any(|seed| simulate(seed, true).stale_commits > 0));
}
