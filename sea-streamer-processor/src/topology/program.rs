//! A topology's operators, wired into functions that call each other. All tasks share them.

use std::{any::Any, collections::HashMap, sync::Arc};

use sea_streamer_types::{Message, Result, StreamName};

use super::{
    context::Context,
    event::{Event, Meta, Value},
    port::{NodeId, Port},
    state::{Clock, Store},
    tally::Grouping,
};

type Handler<V> = Arc<dyn Fn(&mut Context, Event<V>) -> Result<()> + Send + Sync>;
type Inlet = Box<dyn Fn(&Message) -> Result<Decoded> + Send + Sync>;
/// Takes an [`Event`], if that is of its type.
type TypedInlet = Box<dyn Fn(&dyn Any) -> Option<Result<Decoded>> + Send + Sync>;
type Delivery = Box<dyn FnOnce(&mut Context, i64) -> Result<()> + Send>;
type OnTimer = Box<dyn Fn(&mut Context, Clock, i64, &[u8]) -> Result<()> + Send + Sync>;
/// Emits the change of a key from one stored row to another.
type Replay = Box<dyn Fn(&mut Context, &[u8], [Option<&[u8]>; 2]) -> Result<()> + Send + Sync>;
type OnContext = Box<dyn Fn(&mut Context) -> Result<()> + Send + Sync>;

/// A message that is ready to enter the topology.
pub(super) struct Decoded {
    /// `None` if it has no event time of its own.
    pub(super) time: Option<i64>,
    /// Takes its shard's event time.
    pub(super) deliver: Delivery,
}

/// The handlers of a port.
pub(super) struct Outlet<V>(Vec<Handler<V>>);

impl<V: Value> Outlet<V> {
    pub(super) fn is_unused(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn emit(&self, cx: &mut Context, meta: Meta, value: Option<V>) -> Result<()> {
        let Some((last, others)) = self.0.split_last() else { return Ok(()) };
        let event = Event { meta, value };
        others.iter().try_for_each(|handler| handler(cx, event.clone()))?;
        last(cx, event)
    }
}

/// What a node that turns `V` into `U` knows of its place.
pub(super) struct Scope<V, U> {
    pub(super) node: NodeId,
    pub(super) out: Outlet<U>,
    pub(super) late: Outlet<V>,
    delays: Arc<[i64]>,
}

impl<V, U> Scope<V, U> {
    /// The event time by which this record is judged.
    pub(super) fn now(&self, cx: &Context, meta: &Meta) -> i64 {
        self.now_at(self.node, cx, meta)
    }

    /// The same, as another node would have it.
    pub(super) fn now_at(&self, node: NodeId, cx: &Context, meta: &Meta) -> i64 {
        cx.time.max(meta.seen).saturating_sub(self.delays[node])
    }
}

/// What a node's timers are named by.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    /// The row that the timer ends, and that goes even if the timer fails.
    Ending,
    /// The same, for a left row. The right one with the same key and tail goes too.
    EndingPair,
    /// A row that outlives it.
    Row,
    /// A step's key.
    Key,
}

/// A call that is made by the clock, in each task, without a key.
pub(super) struct Periodic {
    pub(super) node: NodeId,
    pub(super) store: Store,
    pub(super) depth: usize,
    pub(super) every: i64,
    pub(super) call: OnContext,
}

pub(super) struct Timed {
    pub(super) node: NodeId,
    pub(super) store: Store,
    pub(super) naming: Naming,
    pub(super) delay: i64,
    pub(super) depth: usize,
    pub(super) fire: OnTimer,
}

#[derive(Default)]
pub(super) struct Program {
    /// For sources and repartitionings.
    pub(super) inlets: HashMap<NodeId, Inlet>,
    /// For sources in a test, each with its type's name.
    pub(super) typed_inlets: HashMap<NodeId, (TypedInlet, &'static str)>,
    /// In the order of their nodes.
    pub(super) timed: Vec<Timed>,
    /// For the timers of [`Clock::Expiry`].
    pub(super) expiring: Vec<Timed>,
    pub(super) periodic: Vec<Periodic>,
    pub(super) before_commit: Vec<OnContext>,
    /// For tables.
    pub(super) replays: HashMap<NodeId, Replay>,
    pub(super) nodes: usize,
    /// The [depth](super::pipeline) at which each node emits.
    pub(super) depths: Vec<usize>,
}

/// The streams that nodes write. A repartitioning that has none hands its records straight on.
pub(super) type Destinations = HashMap<NodeId, StreamName>;

pub(super) struct Wiring {
    pub(super) node: NodeId,
    pub(super) program: Program,
    pub(super) destinations: Destinations,
    pub(super) delays: Arc<[i64]>,
    /// The repartitionings that may send [tallies](super::tally), which come out of their port for late records.
    pub(super) tallied: HashMap<NodeId, Grouping>,
    /// The depth at which each node takes its input.
    input_depths: Vec<usize>,
    handlers: HashMap<Port, Vec<Box<dyn Any>>>,
}

impl Wiring {
    /// `delays` and `depths` have one for each node. Its depths are those of its input and of its output.
    pub(super) fn new(
        destinations: Destinations,
        delays: Vec<i64>,
        depths: Vec<(usize, usize)>,
    ) -> Self {
        let (input_depths, depths) = depths.into_iter().unzip();
        let program = Program { nodes: delays.len(), depths, ..Program::default() };
        Self {
            node: 0,
            program,
            destinations,
            delays: delays.into(),
            tallied: HashMap::new(),
            input_depths,
            handlers: HashMap::new(),
        }
    }

    pub(super) fn has_calls(&self) -> bool {
        self.input_depths.iter().any(|depth| *depth > 0)
    }

    pub(super) fn connect<V: Value>(
        &mut self,
        from: Port,
        handler: impl Fn(&mut Context, Event<V>) -> Result<()> + Send + Sync + 'static,
    ) {
        let (mut handler, depth): (Handler<V>, _) =
            (Arc::new(handler), self.input_depths[self.node]);
        if self.has_calls() {
            handler = Arc::new(move |cx, event| descend(cx, depth, &handler, event));
        }
        self.handlers.entry(from).or_default().insert(0, Box::new(handler));
    }

    pub(super) fn outlet<V: Value>(&self, is_late: bool) -> Outlet<V> {
        let handlers = self.handlers.get(&Port { node: self.node, is_late }).into_iter().flatten();
        Outlet(handlers.filter_map(|handler| handler.downcast_ref().cloned()).collect())
    }

    pub(super) fn scope<V: Value, U: Value>(&self) -> Scope<V, U> {
        Scope {
            node: self.node,
            out: self.outlet(false),
            late: self.outlet(true),
            delays: self.delays.clone(),
        }
    }

    /// `fire` gets the clock, the time that the timer was set for, and its name.
    pub(super) fn on_timer(
        &mut self,
        store: &Store,
        naming: Naming,
        fire: impl Fn(&mut Context, Clock, i64, &[u8]) -> Result<()> + Send + Sync + 'static,
    ) {
        let timed = self.timed(store, naming, Box::new(fire));
        self.program.timed.insert(0, timed);
    }

    /// `expire` gets the time that the timer was set for, and the whole key of its row.
    pub(super) fn on_expiry(
        &mut self,
        store: &Store,
        expire: impl Fn(&mut Context, i64, &[u8]) -> Result<()> + Send + Sync + 'static,
    ) {
        let named = store.clone();
        let fire: OnTimer = Box::new(move |cx, _, due, name| expire(cx, due, &named.whole(name)));
        let timed = self.timed(store, Naming::Row, fire);
        self.program.expiring.push(timed);
    }

    fn timed(&self, store: &Store, naming: Naming, fire: OnTimer) -> Timed {
        let (node, store) = (self.node, store.clone());
        Timed {
            node,
            store,
            naming,
            delay: self.delays[node],
            depth: self.program.depths[node],
            fire,
        }
    }
}

/// Has an event wait in each queue down to its handler's depth.
fn descend<V: Value>(
    cx: &mut Context,
    depth: usize,
    handler: &Handler<V>,
    event: Event<V>,
) -> Result<()> {
    if cx.pipeline.depth <= depth {
        return handler(cx, event);
    }
    let handler = handler.clone();
    cx.defer(None, Box::new(move |cx| descend(cx, depth, &handler, event)));
    Ok(())
}

impl Program {
    /// Whether event time closes or deletes anything.
    pub(super) fn uses_time(&self) -> bool {
        !self.timed.is_empty() || !self.expiring.is_empty()
    }

    /// Has the nodes write what they hold.
    pub(super) fn release_held(&self, cx: &mut Context) -> Result<()> {
        self.before_commit.iter().try_for_each(|release| release(cx))
    }
}
