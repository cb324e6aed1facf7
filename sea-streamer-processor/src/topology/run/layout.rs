//! Divides a topology into stages and tasks.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Mode, Position, Result, ShardId, StreamName, Streamer,
    backend::{Backend, Subscription},
    internal::{Pipe, advertising, placement_tag},
};

use super::{
    Application,
    connections::{Connected, Connections, Counts, StateServer},
    manifest::{Manifest, Manifests},
};
use crate::{
    topology::graph::{Dependence, Graph, NodeId, SourceKind},
    wrong,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OriginKind {
    Log,
    /// A source without replay, such as stdin.
    Pipe,
    /// The same, but all there from the start.
    File,
    /// A source without replay, which is told of each message whose effects are committed.
    Queue,
    /// A repartitioning, with the stage that writes it and that stage's number of tasks.
    Repartition {
        from: usize,
        senders: u32,
    },
}

/// A stream that a stage reads.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) streamer: SeaStreamer,
    pub(super) stream: StreamName,
    pub(super) shards: u32,
    pub(super) kind: OriginKind,
    /// While a split is being prepared, the number of shards that it really has.
    pub(super) grown_to: Option<u32>,
    /// Its group is the one whose positions follow the checkpoints.
    pub(super) subscription: Subscription,
    /// The node for each of the subscription's streams. Only stdin has several.
    pub(super) nodes: Vec<NodeId>,
}

impl Origin {
    pub(super) fn is_pipe(&self) -> bool {
        matches!(self.kind, OriginKind::Pipe | OriginKind::File | OriginKind::Queue)
    }

    pub(super) fn shard(&self, index: u32) -> ShardId {
        ShardId::new(&self.stream, index)
    }
}

#[derive(Clone)]
pub(super) struct StagePlan {
    pub(super) origins: Vec<Origin>,
    /// The origin that names the tasks, and whose group shares them out.
    pub(super) lead: usize,
    /// With just one, that reads all shards.
    pub(super) tasks: u32,
    /// The repartitionings that it sends watermarks through, each with its number of shards.
    pub(super) repartitions: Vec<(NodeId, u32)>,
    /// Whether event time or the order of its senders' records matters here, or in a later stage.
    pub(super) needs_watermarks: bool,
    pub(super) nodes: BTreeSet<NodeId>,
    /// Names and labels.
    pub(super) stores: Vec<(String, String)>,
    /// The most that any of its stores depends on.
    depends_on: Dependence,
    pub(super) is_global: bool,
    pub(super) is_shared: bool,
}

pub(super) const GLOBAL_TASK: &str = "global";

impl StagePlan {
    pub(super) fn task_name(&self, index: u32) -> String {
        if self.is_global {
            GLOBAL_TASK.into()
        } else {
            crate::checkpoint::task_name(&self.lead_shard(index))
        }
    }

    /// The shard that a task is named after, and shared out with.
    pub(super) fn lead_shard(&self, task: u32) -> ShardId {
        self.origins[self.lead].shard(task)
    }

    pub(super) fn task_of(&self, shard: &ShardId) -> u32 {
        if self.tasks == 1 { 0 } else { shard.index() }
    }

    pub(super) fn minds_order(&self) -> bool {
        self.origins.len() > 1 || self.depends_on == Dependence::Order
    }

    /// The shards of `origin` that a task reads.
    pub(super) fn shards_of(&self, task: u32, origin: &Origin) -> std::ops::Range<u32> {
        if self.tasks == 1 { 0..origin.shards } else { task..task + 1 }
    }
}

pub(super) struct Destination {
    pub(super) stream: StreamName,
    pub(super) backend: Arc<dyn Backend>,
    /// Whether the state's transactions write it.
    pub(super) is_with_state: bool,
}

pub(super) struct Layout {
    pub(super) state_server: Option<StateServer>,
    pub(super) stages: Vec<StagePlan>,
    pub(super) destinations: BTreeMap<NodeId, Destination>,
    /// Whether the end of the sources closes all windows.
    pub(super) finishes: bool,
    /// Whether a shutdown does too, because their input is acknowledged and no server keeps them.
    pub(super) finishes_at_stop: bool,
}

impl Layout {
    /// The layout for the shards that the sources have, if they `may_grow`; or else for those that they had.
    /// A stage without a source follows the widest only where that has a multiple of its tasks.
    pub(super) async fn make(
        graph: &Graph,
        application: &Application,
        connections: &Connections,
        counts: &Counts,
        recorded: &Manifest,
        may_grow: bool,
    ) -> Result<Self> {
        let Connections { mut sources, outputs, state_server } = connections.clone();
        sources.sort_by_key(|source| source.kind);
        let is_splittable = !sources.iter().any(|source| source.is_pipe() && !source.is_global());
        let counted = sources.iter().map(|source| {
            let is_held = !may_grow && is_splittable && !source.is_global();
            let had = recorded.shards_of(&source.stream).filter(|_| is_held);
            (source, counts[&source.node].min(had.unwrap_or(u32::MAX)))
        });
        let (globals, streams): (Vec<_>, Vec<_>) =
            counted.partition(|(source, _)| source.is_global());
        let has_pipe = streams.iter().any(|(source, _)| source.is_pipe());
        // A queue's next run goes on with the windows, if there is a server to keep them.
        let is_last_run = |source: &Connected| {
            source.is_pipe() && (!source.takes_acks() || state_server.is_none())
        };
        let finishes = application.finish || streams.iter().any(|(source, _)| is_last_run(source));
        let mut layout = Self {
            finishes_at_stop: state_server.is_none()
                && streams.iter().any(|(source, _)| source.takes_acks()),
            state_server,
            stages: Vec::new(),
            destinations: BTreeMap::new(),
            finishes,
        };
        for (node, streamer, is_with_state) in outputs {
            let (stream, backend) = (streamer.url_stream()?, streamer.backend());
            layout.destinations.insert(node, Destination { stream, backend, is_with_state });
        }

        let firsts = graph.stages();
        let is_global =
            |node: NodeId| globals.iter().any(|(source, _)| firsts[source.node] == firsts[node]);
        let is_shared = layout.state_server.is_some()
            && !has_pipe
            && streams.iter().all(|(source, _)| source.subscription.mode == Mode::Balanced);
        // One task needs no repartitioning.
        if layout.state_server.is_none()
            || has_pipe
            || streams.iter().all(|(_, shards)| *shards == 1)
        {
            layout.stages.push(stage(graph, |node| !is_global(node), &streams, 1));
        } else {
            layout.divide(graph, &streams, is_global, (recorded, may_grow))?;
        }
        for (number, stage) in layout.stages.iter_mut().enumerate() {
            stage.is_shared = is_shared;
            for (place, origin) in stage.origins.iter_mut().enumerate() {
                let subscription = &mut origin.subscription;
                subscription.member = format!("{}-{number}", subscription.member);
                if let Some(address) = &application.advertised {
                    subscription.member = advertising(&subscription.member, address);
                }
                if matches!(origin.kind, OriginKind::Repartition { .. }) {
                    subscription.group = origin.stream.to_string();
                    // An output's own shards= would apply to this stream too.
                    let url = origin.streamer.backend().address().url().clone();
                    if url.option::<u32>("shards")?.is_some() {
                        origin.streamer = application
                            .registry
                            .connect_url(url.with_option("shards", origin.shards))
                            .await?;
                    }
                } else if place != stage.lead {
                    subscription.group = format!("{}.{}", subscription.group, origin.stream);
                }
            }
        }
        if !globals.is_empty() {
            layout
                .stages
                .push(StagePlan { is_global: true, ..stage(graph, is_global, &globals, 1) });
        }
        if let Some(state_server) = &layout.state_server {
            state_server.streamer.backend().check_transaction(&state_server.streams).await?;
        }
        Ok(layout)
    }

    fn divide(
        &mut self,
        graph: &Graph,
        sources: &[(&Connected, u32)],
        is_global: impl Fn(NodeId) -> bool,
        (recorded, may_grow): (&Manifest, bool),
    ) -> Result<()> {
        let (Some(state_server), firsts) = (&mut self.state_server, graph.stages()) else {
            return Ok(());
        };
        let order: Vec<_> =
            (0..firsts.len()).filter(|&node| firsts[node] == node && !is_global(node)).collect();
        let widest = sources.iter().map(|(_, shards)| *shards).max().unwrap_or(1);
        // A repartitioning is written in the same transactions as the outputs.
        let named = state_server.streams.iter().map(|(stream, _)| stream.clone());
        let mut named = named.chain(state_server.streamer.url_streams().unwrap_or_default());
        let tag =
            named.find_map(|stream| placement_tag(&stream).map(str::to_owned)).unwrap_or_default();
        drop(named);
        let stream_of =
            |name| StreamName::from(format!("{tag}{}.{name}.repartition", state_server.name));
        for &first in &order {
            let own: Vec<_> = sources
                .iter()
                .filter(|(source, _)| firsts[source.node] == first)
                .copied()
                .collect();
            if own.iter().map(|(_, shards)| shards).collect::<BTreeSet<_>>().len() > 1 {
                let counts: Vec<_> = own
                    .iter()
                    .map(|(source, shards)| format!("{:?} has {shards}", source.stream))
                    .collect();
                let remedy = match may_grow
                    && own.iter().all(|(it, _)| recorded.shards_of(&it.stream).is_some())
                {
                    true => {
                        "give all the same number with `sea-streamer stream alter`, and the state is kept"
                    }
                    false => "call repartition() on all but one",
                };
                return Err(wrong(format!(
                    "streams that are joined or merged need the same number of shards, but {}; {remedy}",
                    counts.join(" and ")
                )));
            }
            let mut inlets = graph.repartitions().filter(|(node, _)| firsts[*node] == first);
            let had = inlets.find_map(|(_, name)| recorded.shards_of(&stream_of(name)));
            let kept = had.filter(|had| !may_grow || !widest.is_multiple_of(*had));
            let tasks = own.first().map(|(_, shards)| *shards).or(kept).unwrap_or(widest);
            self.stages.push(stage(graph, |node| firsts[node] == first, &own, tasks));
        }
        let stage_of = |node: NodeId| order.partition_point(|&first| first < firsts[node]);
        for (node, name) in graph.repartitions() {
            let stream = stream_of(name);
            state_server.streamer.backend().check_stream(&stream)?;
            let (from, to) = (stage_of(graph.nodes[node].parents[0].node), stage_of(node));
            let (senders, shards, mut subscription) =
                (self.stages[from].tasks, self.stages[to].tasks, sources[0].0.subscription.clone());
            (subscription.streams, subscription.from, subscription.until) =
                (vec![stream.clone()], Position::Earliest, None);
            state_server.streams.push((stream.clone(), Some(shards)));
            self.destinations.insert(
                node,
                Destination {
                    stream: stream.clone(),
                    backend: state_server.streamer.backend(),
                    is_with_state: true,
                },
            );
            self.stages[from].repartitions.push((node, shards));
            let (streamer, kind) =
                (state_server.streamer.clone(), OriginKind::Repartition { from, senders });
            self.stages[to].origins.push(Origin {
                streamer,
                stream,
                shards,
                kind,
                grown_to: None,
                subscription,
                nodes: vec![node],
            });
        }
        self.leave_out_unneeded_watermarks();
        Ok(())
    }

    /// Stages form no loop, so this ends with the earliest that only counts.
    fn leave_out_unneeded_watermarks(&mut self) {
        let only_counts = |stage: &StagePlan| {
            stage.needs_watermarks
                && stage.repartitions.is_empty()
                && !stage.minds_order()
                && stage.depends_on == Dependence::Nothing
        };
        while let Some(stage) = self.stages.iter_mut().find(|stage| only_counts(stage)) {
            stage.needs_watermarks = false;
            let nodes: Vec<_> =
                stage.origins.iter().flat_map(|origin| origin.nodes.clone()).collect();
            for stage in &mut self.stages {
                stage.repartitions.retain(|(node, _)| !nodes.contains(node));
            }
        }
    }

    /// An instance that dies while its tasks are idle leaves them so until they have moved.
    pub(super) fn warn_if_idle_is_short(&self, idle: Duration) {
        let senders =
            self.stages.iter().filter(|stage| stage.is_shared && !stage.repartitions.is_empty());
        let leases = senders.map(|stage| stage.origins[stage.lead].subscription.lease_or_default());
        if let Some(lease) = leases.max().filter(|lease| idle <= *lease) {
            tracing::warn!(
                "idle={idle:?} is not above lease={lease:?}, so if an instance dies during a lull, its \
                 shards may be overtaken and their records be late; raise idle=, or lower lease="
            );
        }
    }

    /// Those that keep their state on the server.
    pub(super) fn kept_stages(&self) -> impl Iterator<Item = &StagePlan> + Clone {
        self.stages.iter().filter(|stage| !stage.is_global)
    }

    /// Whether work that has not been committed can be done again, from a checkpoint.
    pub(super) fn can_redo(&self) -> bool {
        self.state_server.is_some()
            && !self
                .stages
                .iter()
                .filter(|it| !it.is_global)
                .flat_map(|it| &it.origins)
                .any(Origin::is_pipe)
    }

    pub(super) fn repartitions(&self) -> impl Iterator<Item = &Origin> {
        self.stages
            .iter()
            .flat_map(|stage| &stage.origins)
            .filter(|origin| matches!(origin.kind, OriginKind::Repartition { .. }))
    }

    /// Returns their identities.
    pub(super) async fn create_repartitions(&self, manifests: &Manifests) -> Result<Vec<String>> {
        let mut identities = Vec::new();
        for repartition in self.repartitions() {
            let backend = repartition.streamer.backend();
            manifests.ensure_repartition(&repartition.stream, repartition.shards).await?;
            identities.push(backend.stream_identity(&repartition.stream).await?);
        }
        Ok(identities)
    }
}

fn stage(
    graph: &Graph,
    has: impl Fn(NodeId) -> bool,
    sources: &[(&Connected, u32)],
    tasks: u32,
) -> StagePlan {
    let (mut origins, mut lead) = (Vec::<Origin>::new(), None);
    for &(source, shards) in sources {
        let kind = match source.pipe() {
            _ if !source.is_pipe() => OriginKind::Log,
            _ if source.takes_acks() => OriginKind::Queue,
            Some(Pipe::File) => OriginKind::File,
            _ => OriginKind::Pipe,
        };
        // Stdin's lines keep their order, whichever stream each is for.
        if let Some(stdin) =
            origins.iter_mut().find(|origin| source.shares_input_with(&origin.streamer))
        {
            let place = if source.kind == SourceKind::Stream && lead.is_none() {
                0
            } else {
                stdin.nodes.len()
            };
            stdin.subscription.streams.insert(place, source.stream.clone());
            stdin.nodes.insert(place, source.node);
        } else {
            let (streamer, stream, subscription) =
                (source.streamer.clone(), source.stream.clone(), source.subscription.clone());
            origins.push(Origin {
                streamer,
                stream,
                shards,
                kind,
                grown_to: None,
                subscription,
                nodes: vec![source.node],
            });
        }
        if source.kind == SourceKind::Stream {
            lead = lead.or(origins.iter().position(|origin| origin.nodes.contains(&source.node)));
        }
    }
    let nodes = graph.nodes.iter().enumerate().filter(|(id, _)| has(*id));
    let stateful = nodes.clone().filter(|(_, node)| node.store.is_some());
    let depends_on = stateful.map(|(_, node)| node.depends_on).max().unwrap_or_default();
    let stores = nodes
        .filter_map(|(_, node)| Some((node.store.as_ref()?.name().to_owned(), node.label.clone())))
        .collect();
    StagePlan {
        origins,
        lead: lead.unwrap_or(0),
        tasks,
        repartitions: Vec::new(),
        needs_watermarks: true,
        nodes: (0..graph.nodes.len()).filter(|id| has(*id)).collect(),
        stores,
        depends_on,
        is_global: false,
        is_shared: false,
    }
}
