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
const BYTES_PER_WRITE: usize = 8 << 20;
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
    is_cut: bool,
}

impl Lane {
    fn job(&mut self, number: u64) -> Option<&mut (Stage, Load)> {
        self.jobs.get_mut(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }

    /// Moves the finished jobs at the front into writes.
    fn gather(&mut self) {
        while let Some((Stage::Done(done), load)) = self.jobs.front_mut() {
            if self.writes.back().is_none_or(Write::is_full) {
                self.writes.push_back(Write::default());
            }
            if let Some(write) = self.writes.back_mut() {
                write.messages.append(&mut done.messages);
                write.records.append(&mut done.records);
                write.ends.push((write.messages.len(), write.records.len()));
                write.summary += done.summary;
                write.load.add(*load);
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
    fn is_full(&self) -> bool {
        self.load.output_bytes >= BYTES_PER_WRITE
    }
}

pub(crate) struct Window {
    max_in_flight: usize,
    batching: Option<(usize, Duration)>,
    /// With one call at a time, arrival order is order enough.
    hasher: Option<RandomState>,
    lanes: BTreeMap<LaneId, Lane>,
    ready: VecDeque<JobId>,
    /// For each key that has a job ready or running, the jobs behind that one.
    behind: HashMap<u64, VecDeque<JobId>>,
    load: Load,
}

impl Window {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            max_in_flight: settings.max_in_flight,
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
            && self.load.output_bytes < BYTES_PER_WRITE
    }

    pub(crate) fn has_output_backlog(&self) -> bool {
        self.load.output_bytes >= MOST_BYTES
    }

    pub(crate) fn is_drained(&self, lane: LaneId) -> bool {
        self.lanes.get(&lane).is_none_or(|lane| lane.jobs.is_empty() && lane.writes.is_empty())
    }

    /// With `is_alone`, it joins no batch.
    pub(crate) fn push(&mut self, id: LaneId, message: Message, is_alone: bool) {
        let lane = self.lanes.entry(id).or_default();
        if lane.is_cut {
            return;
        }
        let bytes = message.size() + 64 * message.headers().len();
        let load = Load { messages: 1, unfinished: 1, input_bytes: bytes, output_bytes: 0 };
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

    /// The next job to run, or else the time at which one will stop waiting for more messages.
    pub(crate) fn start(
        &mut self,
        may_linger: bool,
    ) -> Result<(JobId, Vec<Message>), Option<Instant>> {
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
                        Stage::Alone(message) => return Ok((job, vec![message])),
                        Stage::Waiting(messages, _) => return Ok((job, messages)),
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
        load.output_bytes = done.records.iter().map(|(_, record)| weight(record)).sum();
        self.load.output_bytes += load.output_bytes;
        self.load.unfinished -= std::mem::take(&mut load.unfinished);
        *stage = Stage::Done(done);
        let had_nothing = lane.writes.is_empty();
        lane.gather();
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
mod tests {
    use proptest::prelude::*;
    use sea_streamer_types::{Record, ShardId, Timestamp};

    use super::*;

    proptest! {
        #[test]
        fn keys_take_turns_and_each_lane_comes_out_in_order(
            inputs in prop::collection::vec((0u32..3, 0u8..4), 1..60),
            choices in prop::collection::vec(any::<prop::sample::Index>(), 60),
            batch in prop::option::of(1usize..5),
            cut_after in 0usize..80,
        ) {
            let batching = batch.map(|max| (max, Duration::ZERO));
            let mut window = Window::new(&Settings { concurrency: Some(8), batching, ..Settings::default() });
            let mut expected = [Vec::new(), Vec::new(), Vec::new()];
            for (sequence, &(lane, key)) in inputs.iter().enumerate() {
                let record = Record::new("").with_key(&[lane as u8, key]);
                let message = Message::new(ShardId::new("s", lane), (sequence as u64).into(), Timestamp::from_millis(0), record);
                expected[lane as usize].push(sequence);
                window.push(lane.into(), message, false);
            }

            let mut running: Vec<(JobId, Vec<Message>)> = Vec::new();
            let (mut last_of_key, mut written) = (HashMap::new(), [Vec::new(), Vec::new(), Vec::new()]);
            for (step, choice) in choices.iter().enumerate() {
                if step == cut_after {
                    window.cut(0);
                }
                while let Ok((job, messages)) = window.start(false) {
                    for message in &messages {
                        prop_assert!(running.iter().flat_map(|(_, held)| held).all(|held| held.key() != message.key()));
                        let earlier = last_of_key.insert(message.key().unwrap().to_vec(), message.sequence());
                        prop_assert!(earlier < Some(message.sequence()));
                    }
                    running.push((job, messages));
                }
                if !running.is_empty() {
                    let (job, messages) = running.swap_remove(choice.index(running.len()));
                    let records = messages.iter().map(|message| (message.sequence().parts().0 as usize, message.into())).collect();
                    window.finish(job, Done { messages, records, ..Done::default() });
                    if let Some(write) = window.take_done(job.lane) {
                        written[job.lane as usize].extend(write.records.iter().map(|(sequence, _)| *sequence));
                        prop_assert_eq!(write.messages.last().map(|last| last.sequence().parts().0 as usize), written[job.lane as usize].last().copied());
                        window.written(write.load);
                    }
                }
            }
            prop_assert!(expected[0].starts_with(&written[0]) && (cut_after < 60 || expected[0] == written[0]));
            prop_assert_eq!(&written[1..], &expected[1..]);
            prop_assert_eq!(window.load, Load::default());
        }
    }
}
