//! The work in flight. Jobs with the same key run in turn, any others at once, and each lane's
//! results come out in the order of its input.

use std::{
    collections::{BTreeMap, HashMap, VecDeque, hash_map::Entry},
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use sea_streamer_types::Message;
use tokio::time::Instant;

use crate::{
    Summary,
    emitter::{Emitted, weight},
    settings::Settings,
};

/// For input, and again for output that waits to be written.
const MOST_BYTES: usize = 16 << 20;
const BYTES_PER_TRANSACTION: usize = 8 << 20;
/// A producer makes its own batches, so a larger write would only take fresh memory.
const BYTES_PER_SEND: usize = 1 << 20;
const IDLE_CAPACITY: usize = 64;

/// One stretch of reading one shard. A lane that is removed never comes back.
pub(crate) type LaneId = u64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct JobId {
    pub(crate) lane: LaneId,
    number: u64,
    key: Option<u64>,
}

/// What some work counts for against the limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Load {
    messages: usize,
    /// Those of the messages that the handler is not done with.
    unfinished: usize,
    input_bytes: usize,
    output_bytes: usize,
}

impl Load {
    #[inline]
    fn of(message: &Message) -> Self {
        let input_bytes = message.size() + 64 * message.headers().len();
        Self { messages: 1, unfinished: 1, input_bytes, output_bytes: 0 }
    }

    /// What this becomes once the handler has given these records for it.
    #[inline]
    fn finished(self, records: &Emitted) -> Self {
        let output_bytes = records.iter().map(|(_, record)| weight(record)).sum();
        Self { unfinished: 0, output_bytes, ..self }
    }

    fn add(&mut self, other: Self) {
        self.messages += other.messages;
        self.unfinished += other.unfinished;
        self.input_bytes += other.input_bytes;
        self.output_bytes += other.output_bytes;
    }

    fn subtract(&mut self, other: Self) {
        self.messages -= other.messages;
        self.unfinished -= other.unfinished;
        self.input_bytes -= other.input_bytes;
        self.output_bytes -= other.output_bytes;
    }
}

/// Messages that have been handled, with what is to be written for them.
#[derive(Default)]
pub(crate) struct Done {
    pub(crate) messages: Vec<Message>,
    pub(crate) records: Emitted,
    pub(crate) summary: Summary,
}

/// What is to be written for some messages of a lane, and then acknowledged.
#[derive(Default)]
pub(crate) struct Write {
    pub(crate) records: Emitted,
    pub(crate) messages: Vec<Message>,
    /// Where each call's messages end, and its records.
    pub(crate) ends: Vec<(usize, usize)>,
    pub(crate) summary: Summary,
    pub(crate) load: Load,
}

/// Messages of one lane that are handled one after the other. A job for each would cost more than a
/// quick handler does, so only the call that is under way has one.
pub(crate) struct Streak {
    done: Write,
    current: Load,
    rest: VecDeque<Message>,
}

impl Streak {
    #[inline]
    pub(crate) fn may_go_on(&self) -> bool {
        !self.rest.is_empty() && self.done.load.output_bytes < BYTES_PER_SEND
    }

    /// Keeps the result of the call under way, and gives the next call's message.
    #[inline]
    pub(crate) fn go_on(&mut self, done: &mut Done) -> Vec<Message> {
        if self.done.ends.is_empty() {
            self.done.reserve(self.rest.len());
        }
        self.done.add_call(done, self.current.finished(&done.records));
        let mut next = std::mem::take(&mut done.messages);
        next.extend(self.rest.pop_front().inspect(|message| self.current = Load::of(message)));
        next
    }
}

enum Stage {
    /// It waits without an allocation of its own.
    Alone(Message),
    /// Until this time, a micro-batch may wait for more.
    Waiting(Vec<Message>, Option<Instant>),
    Running,
    Done(Done),
}

#[derive(Default)]
struct Lane {
    first: u64,
    jobs: VecDeque<(Stage, Load)>,
    /// The finished jobs before `first`, merged into writes.
    writes: VecDeque<Write>,
    /// With one call at a time, the messages that wait, in the runs that they came in.
    runs: VecDeque<VecDeque<Message>>,
    is_cut: bool,
}

impl Lane {
    fn job(&mut self, number: u64) -> Option<&mut (Stage, Load)> {
        self.jobs.get_mut(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }

    /// Moves the finished jobs at the front into writes.
    fn gather(&mut self, write_bytes: usize) {
        while let Some((Stage::Done(done), load)) = self.jobs.front_mut() {
            if self.writes.back().is_none_or(|write| write.load.output_bytes >= write_bytes) {
                self.writes.push_back(Write::default());
            }
            if let Some(write) = self.writes.back_mut() {
                write.add_call(done, *load);
            }
            self.jobs.pop_front();
            self.first += 1;
        }
        // One lane's backlog must not keep its memory once it has moved to other lanes.
        if self.jobs.is_empty() {
            self.jobs.shrink_to(IDLE_CAPACITY);
        }
    }
}

impl Write {
    fn reserve(&mut self, calls: usize) {
        self.messages.reserve(calls + 1);
        self.records.reserve(calls + 1);
        self.ends.reserve(calls + 1);
    }

    #[inline]
    fn add_call(&mut self, done: &mut Done, load: Load) {
        self.messages.append(&mut done.messages);
        self.records.append(&mut done.records);
        self.ends.push((self.messages.len(), self.records.len()));
        self.summary += done.summary;
        self.load.add(load);
    }

    fn append(&mut self, mut later: Self) {
        let (messages, records) = (self.messages.len(), self.records.len());
        self.ends.extend(later.ends.iter().map(|end| (messages + end.0, records + end.1)));
        self.messages.append(&mut later.messages);
        self.records.append(&mut later.records);
        self.summary += later.summary;
        self.load.add(later.load);
    }
}

pub(crate) struct Window {
    max_in_flight: usize,
    /// The output at which a write is full.
    write_bytes: usize,
    batching: Option<(usize, Duration)>,
    /// With one call at a time, arrival order is order enough.
    hasher: Option<RandomState>,
    lanes: BTreeMap<LaneId, Lane>,
    /// In streaks, each stands for a run of its lane.
    ready: VecDeque<JobId>,
    /// For each key that has a job ready or running, the jobs behind that one.
    behind: HashMap<u64, VecDeque<JobId>>,
    load: Load,
}

impl Window {
    pub(crate) fn new(settings: &Settings, is_transactional: bool) -> Self {
        Self {
            max_in_flight: settings.max_in_flight,
            write_bytes: if is_transactional { BYTES_PER_TRANSACTION } else { BYTES_PER_SEND },
            batching: settings.batching,
            hasher: (settings.concurrency() > 1 || settings.is_parallel).then(RandomState::new),
            lanes: BTreeMap::new(),
            ready: VecDeque::new(),
            behind: HashMap::new(),
            load: Load::default(),
        }
    }

    /// How many more messages fit.
    pub(crate) fn room(&self) -> usize {
        if self.load.input_bytes >= MOST_BYTES {
            0
        } else {
            self.max_in_flight.saturating_sub(self.load.messages)
        }
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.load.messages
    }

    pub(crate) fn unfinished(&self) -> usize {
        self.load.unfinished
    }

    /// Whether the handler has a backlog, and not the output.
    pub(crate) fn waits_for_handler(&self) -> bool {
        !self.ready.is_empty()
            && self.load.unfinished > self.load.messages / 4 * 3
            && self.load.output_bytes < BYTES_PER_TRANSACTION
    }

    pub(crate) fn has_output_backlog(&self) -> bool {
        self.load.output_bytes >= MOST_BYTES
    }

    pub(crate) fn is_drained(&self, lane: LaneId) -> bool {
        self.lanes.get(&lane).is_none_or(|lane| {
            lane.jobs.is_empty() && lane.writes.is_empty() && lane.runs.is_empty()
        })
    }

    fn works_in_streaks(&self) -> bool {
        self.hasher.is_none() && self.batching.is_none()
    }

    /// A message that `is_alone` joins no batch.
    pub(crate) fn push(
        &mut self,
        id: LaneId,
        messages: Vec<Message>,
        is_alone: impl Fn(&Message) -> bool,
    ) {
        if !self.works_in_streaks() {
            return messages.into_iter().for_each(|message| {
                let is_alone = is_alone(&message);
                self.push_job(id, message, is_alone);
            });
        }
        let lane = self.lanes.entry(id).or_default();
        if !lane.is_cut && !messages.is_empty() {
            messages.iter().for_each(|message| self.load.add(Load::of(message)));
            lane.runs.push_back(messages.into());
            self.ready.push_back(JobId { lane: id, number: 0, key: None });
        }
    }

    fn push_job(&mut self, id: LaneId, message: Message, is_alone: bool) {
        let lane = self.lanes.entry(id).or_default();
        if lane.is_cut {
            return;
        }
        let load = Load::of(&message);
        self.load.add(load);
        if let (Some((max, _)), Some((Stage::Waiting(batch, until), so_far))) =
            (self.batching, lane.jobs.back_mut())
            && batch.len() < max
            && !is_alone
        {
            batch.push(message);
            until.take_if(|_| batch.len() == max);
            return so_far.add(load);
        }

        let key = self.hasher.as_ref().and_then(|hasher| match self.batching {
            Some(_) => Some(id),
            None => message.key().map(|key| hasher.hash_one(key)),
        });
        let job = JobId { lane: id, number: lane.first + lane.jobs.len() as u64, key };
        let stage = match self.batching.filter(|(max, _)| *max > 1 && !is_alone) {
            Some((_, linger)) => Stage::Waiting(vec![message], Some(Instant::now() + linger)),
            None => Stage::Alone(message),
        };
        lane.jobs.push_back((stage, load));
        match key.map(|key| self.behind.entry(key)) {
            Some(Entry::Occupied(mut queue)) => return queue.get_mut().push_back(job),
            Some(Entry::Vacant(free)) => _ = free.insert(VecDeque::new()),
            None => {}
        }
        self.ready.push_back(job);
    }

    /// The next job to run, or else the time at which one will stop waiting for more messages. A streak that
    /// comes with it has to be [taken back](Self::take_back) before anything else is done here.
    pub(crate) fn start(
        &mut self,
        may_linger: bool,
    ) -> Result<(JobId, Vec<Message>, Option<Streak>), Option<Instant>> {
        if self.works_in_streaks() {
            return self.start_streak().ok_or(None);
        }
        let (mut place, mut earliest) = (0, None);
        while let Some(&job) = self.ready.get(place) {
            match self
                .lanes
                .get_mut(&job.lane)
                .and_then(|lane| Some((lane.is_cut, lane.job(job.number)?)))
            {
                Some((false, (Stage::Waiting(_, Some(until)), _)))
                    if may_linger && *until > Instant::now() =>
                {
                    earliest = earliest.into_iter().chain([*until]).min();
                    place += 1;
                }
                Some((_, (stage, _))) => {
                    self.ready.remove(place);
                    match std::mem::replace(stage, Stage::Running) {
                        Stage::Alone(message) => return Ok((job, vec![message], None)),
                        Stage::Waiting(messages, _) => return Ok((job, messages, None)),
                        _ => {}
                    }
                }
                None => {
                    self.ready.remove(place);
                    self.pass_turn(job);
                }
            }
        }
        Err(earliest)
    }

    fn start_streak(&mut self) -> Option<(JobId, Vec<Message>, Option<Streak>)> {
        loop {
            let job = self.ready.pop_front()?;
            let Some(lane) = self.lanes.get_mut(&job.lane) else { continue };
            let Some(mut rest) = lane.runs.pop_front() else { continue };
            let Some(first) = rest.pop_front() else { continue };
            let (job, current) = (JobId { number: lane.first, ..job }, Load::of(&first));
            lane.jobs.push_back((Stage::Running, current));
            return Some((
                job,
                vec![first],
                Some(Streak { done: Write::default(), current, rest }),
            ));
        }
    }

    /// The job is now the streak's last call. Returns what [`finish`](Self::finish) does.
    pub(crate) fn take_back(&mut self, job: JobId, Streak { done, current, rest }: Streak) -> bool {
        let Some(lane) = self.lanes.get_mut(&job.lane) else { return false };
        lane.job(job.number).into_iter().for_each(|(_, load)| *load = current);
        if !rest.is_empty() {
            lane.runs.push_front(rest);
            self.ready.push_front(job);
        }
        if done.ends.is_empty() {
            return false;
        }
        self.load.unfinished -= done.load.messages;
        self.load.output_bytes += done.load.output_bytes;
        let had_nothing = lane.writes.is_empty();
        match lane.writes.back_mut().filter(|last| last.load.output_bytes < self.write_bytes) {
            Some(last) => last.append(done),
            None => lane.writes.push_back(done),
        }
        had_nothing
    }

    fn pass_turn(&mut self, job: JobId) {
        if let Some(Entry::Occupied(mut queue)) = job.key.map(|key| self.behind.entry(key)) {
            match queue.get_mut().pop_front() {
                Some(next) => self.ready.push_back(next),
                None => _ = queue.remove(),
            }
        }
    }

    /// Returns whether its lane now has something to write, and had nothing before.
    pub(crate) fn finish(&mut self, job: JobId, done: Done) -> bool {
        self.pass_turn(job);
        let Some(lane) = self.lanes.get_mut(&job.lane) else { return false };
        let Some((stage, load)) = lane.job(job.number) else { return false };
        self.load.unfinished -= load.unfinished;
        *load = load.finished(&done.records);
        self.load.output_bytes += load.output_bytes;
        *stage = Stage::Done(done);
        let had_nothing = lane.writes.is_empty();
        lane.gather(self.write_bytes);
        had_nothing && !lane.writes.is_empty()
    }

    /// Drops the job and all after it in its lane. Returns false if it had been dropped already.
    pub(crate) fn fail(&mut self, job: JobId) -> bool {
        self.pass_turn(job);
        let lane = self.lanes.get(&job.lane);
        let place = lane.and_then(|lane| {
            Some((job.number - lane.first) as usize).filter(|&place| place < lane.jobs.len())
        });
        place.inspect(|&place| self.cut_at(job.lane, place)).is_some()
    }

    /// Drops the jobs after the last one that has started, and takes no more in this lane.
    pub(crate) fn cut(&mut self, id: LaneId) {
        let started = |(stage, _): &(Stage, _)| matches!(stage, Stage::Running | Stage::Done(_));
        let lane = self.lanes.entry(id).or_default();
        if !lane.is_cut {
            let last_started = lane.jobs.iter().rposition(started);
            self.cut_at(id, last_started.map_or(0, |place| place + 1));
        }
    }

    fn cut_at(&mut self, id: LaneId, place: usize) {
        if let Some(lane) = self.lanes.get_mut(&id) {
            lane.is_cut = true;
            lane.jobs.drain(place..).for_each(|(_, load)| self.load.subtract(load));
            lane.runs
                .drain(..)
                .flatten()
                .for_each(|message| self.load.subtract(Load::of(&message)));
        }
    }

    pub(crate) fn remove(&mut self, id: LaneId) {
        self.cut_at(id, 0);
        let unwritten = self.lanes.remove(&id).into_iter().flat_map(|lane| lane.writes);
        unwritten.for_each(|write| self.load.subtract(write.load));
    }

    pub(crate) fn has_done(&self, id: LaneId) -> bool {
        self.lanes.get(&id).is_some_and(|lane| !lane.writes.is_empty())
    }

    /// The finished jobs at the front of a lane. They count as load until they are [`written`](Self::written).
    pub(crate) fn take_done(&mut self, id: LaneId) -> Option<Write> {
        self.lanes.get_mut(&id)?.writes.pop_front()
    }

    pub(crate) fn written(&mut self, load: Load) {
        self.load.subtract(load);
    }
}

#[cfg(test)]
mod tests;
