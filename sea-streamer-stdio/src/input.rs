//! Shares one input among all the consumers of a process.

use std::{
    collections::{BTreeMap, VecDeque},
    io::Read,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use sea_streamer_types::{Result, StreamName};
use tokio::sync::Notify;

use crate::lines::{Piece, Splitter};

/// How far one consumer may fall behind before the input waits for it.
const BACKLOG_BYTES: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(1);

/// Consumers with the same group and streams share the lines.
pub(crate) type Team = (String, Vec<StreamName>);

/// Which of a team's consumers gets a piece, and how many there are.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub(crate) rank: u32,
    pub(crate) of: u32,
}

pub(crate) struct Input {
    state: Mutex<State>,
    /// Wakes the reading thread.
    changed: Condvar,
    /// Wakes the taps.
    arrived: Notify,
}

struct State {
    /// Here until the first receive, so that consumers made before that miss nothing.
    unread: Option<Splitter>,
    outlets: BTreeMap<u64, Outlet>,
    next_id: u64,
    ending: Option<Result<()>>,
}

struct Outlet {
    team: Option<Team>,
    max_line: usize,
    has_begun: bool,
    is_stopped: bool,
    pieces: VecDeque<(Piece, Share)>,
    bytes: usize,
}

fn weight(piece: &Piece) -> usize {
    128 + if let Piece::Lines(_, lines) = piece { lines.len() } else { 0 }
}

impl Input {
    pub(crate) fn new(source: Box<dyn Read + Send>) -> Arc<Self> {
        let unread = Some(Splitter::new(source));
        let state = State { unread, outlets: BTreeMap::new(), next_id: 0, ending: None };
        Arc::new(Self { state: Mutex::new(state), changed: Condvar::new(), arrived: Notify::new() })
    }

    pub(crate) fn tap(self: &Arc<Self>, team: Option<Team>, max_line: usize) -> Tap {
        let mut state = self.state.lock();
        state.next_id += 1;
        let id = state.next_id;
        let outlet = Outlet {
            team,
            max_line,
            has_begun: false,
            is_stopped: false,
            pieces: VecDeque::new(),
            bytes: 0,
        };
        state.outlets.insert(id, outlet);
        self.changed.notify_all();
        Tap { input: self.clone(), id }
    }

    /// The reading thread. It holds the input weakly, and so ends when nobody can use it any more.
    fn pump(input: &Weak<Self>, mut splitter: Splitter, mut max_line: usize) -> Option<()> {
        let mut has_warned = false;
        loop {
            let read = splitter.next(max_line);
            let piece = match read {
                Ok(Some(piece)) => piece,
                ending => {
                    let input = input.upgrade()?;
                    input.state.lock().ending = Some(ending.map(|_| ()));
                    input.arrived.notify_waiters();
                    return None;
                }
            };
            let mut undealt = Some(piece);
            // Room is awaited after dealing, so that nothing is held here when a consumer stops.
            max_line = loop {
                let input = input.upgrade()?;
                let mut state = input.state.lock();
                let longest = state.open_outlets().map(|outlet| outlet.max_line).max();
                if let Some(piece) = undealt.take_if(|_| longest.is_some()) {
                    state.deal(&piece);
                    input.arrived.notify_waiters();
                }
                if let Some(longest) = longest
                    && state.open_outlets().all(|outlet| outlet.bytes < BACKLOG_BYTES)
                {
                    break longest;
                }
                let is_stuck = input.changed.wait_for(&mut state, PATIENCE).timed_out();
                if is_stuck && state.open_outlets().any(|outlet| !outlet.has_begun) && !has_warned {
                    has_warned = true;
                    tracing::warn!(
                        "stdin is waiting for a consumer that never receives; \
                         read all consumers at the same time, or close the unused one"
                    );
                }
            };
        }
    }
}

impl State {
    fn open_outlets(&self) -> impl Iterator<Item = &Outlet> {
        self.outlets.values().filter(|outlet| !outlet.is_stopped)
    }

    fn deal(&mut self, piece: &Piece) {
        let teams: Vec<_> = self.open_outlets().map(|outlet| &outlet.team).collect();
        let shares: Vec<_> = (teams.iter().enumerate())
            .map(|(place, team)| {
                let mates =
                    |among: &[_]| among.iter().filter(|t| team.is_some() && *t == team).count();
                Share { rank: mates(&teams[..place]) as u32, of: mates(&teams).max(1) as u32 }
            })
            .collect();
        for (outlet, share) in
            self.outlets.values_mut().filter(|outlet| !outlet.is_stopped).zip(shares)
        {
            outlet.bytes += weight(piece);
            outlet.pieces.push_back((piece.clone(), share));
        }
    }
}

/// One consumer's view of the input.
pub(crate) struct Tap {
    input: Arc<Input>,
    id: u64,
}

impl Tap {
    /// Cancel-safe.
    pub(crate) async fn next(&self) -> Result<Option<(Piece, Share)>> {
        loop {
            let arrived = self.input.arrived.notified();
            {
                let mut state = self.input.state.lock();
                if let Some(outlet) = state.outlets.get_mut(&self.id) {
                    outlet.has_begun = true;
                    if let Some(next) = outlet.pieces.pop_front() {
                        outlet.bytes -= weight(&next.0);
                        self.input.changed.notify_all();
                        return Ok(Some(next));
                    }
                    if outlet.is_stopped {
                        return Ok(None);
                    }
                }
                self.begin(&mut state);
                if let Some(ending) = &state.ending {
                    return ending.clone().map(|()| None);
                }
            }
            arrived.await;
        }
    }

    pub(crate) fn stop(&self) {
        if let Some(outlet) = self.input.state.lock().outlets.get_mut(&self.id) {
            outlet.is_stopped = true;
        }
        self.input.changed.notify_all();
        self.input.arrived.notify_waiters();
    }

    fn begin(&self, state: &mut State) {
        let Some(splitter) = state.unread.take() else { return };
        let max_line = state.outlets.values().map(|outlet| outlet.max_line).max().unwrap_or(0);
        let input = Arc::downgrade(&self.input);
        let thread = std::thread::Builder::new().name("sea-streamer-stdin".into());
        if let Err(error) = thread.spawn(move || Input::pump(&input, splitter, max_line)) {
            state.ending =
                Some(Err(crate::error::io_error("start a thread to read the input", error)));
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let mut state = self.input.state.lock();
        let left = state.outlets.remove(&self.id).filter(|outlet| !outlet.pieces.is_empty());
        if let Some(team @ Some((group, _))) = left.as_ref().map(|outlet| &outlet.team)
            && state.outlets.values().any(|outlet| outlet.team == *team)
        {
            tracing::warn!("a member of group {group:?} left its share of stdin unread");
        }
        self.input.changed.notify_all();
    }
}
