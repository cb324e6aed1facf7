//! Connects an application's URLs, finds the server for its state, and refuses what cannot be kept.

use std::{collections::HashSet, time::Duration};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Capability, Mode, Position, Result, StreamName, StreamUrl, Streamer, TaskOptions, Until,
    backend::Subscription,
    internal::{AddressExt, Pipe},
};

use super::{
    Application,
    manifest::{Manifests, has_state},
};
use crate::{
    Guarantee, OnFailure,
    feedback::Feedback,
    plan::{
        check_is_no_input, obstacle_in_input, refusal_of_exactly_once, share_a_connection,
        tables_among, task_options,
    },
    topology::{
        context::DEAD_LETTERS,
        graph::{Graph, NodeId, Role, SourceKind},
    },
    wrong,
};

/// The number of shards of each source.
pub(super) type Counts = std::collections::BTreeMap<NodeId, u32>;

#[derive(Clone)]
pub(super) struct Connected {
    pub(super) node: NodeId,
    pub(super) kind: SourceKind,
    pub(super) streamer: SeaStreamer,
    pub(super) stream: StreamName,
    pub(super) subscription: Subscription,
}

/// The server that keeps an application's state.
#[derive(Clone)]
pub(super) struct StateServer {
    pub(super) name: String,
    pub(super) streamer: SeaStreamer,
    /// What its transactions write, each with its number of shards if that is fixed.
    pub(super) streams: Vec<(StreamName, Option<u32>)>,
    /// Those of them that are a user's tables.
    tables: Vec<StreamName>,
}

impl StateServer {
    pub(super) fn task_options(&self) -> TaskOptions {
        task_options(self.streams.clone(), &self.tables)
    }

    pub(super) fn manifests(&self) -> Manifests {
        Manifests::new(&self.streamer, &self.name, self.task_options())
    }
}

#[derive(Clone)]
pub(super) struct Connections {
    pub(super) sources: Vec<Connected>,
    /// Each with whether the state's transactions write it.
    pub(super) outputs: Vec<(NodeId, SeaStreamer, bool)>,
    pub(super) state_server: Option<StateServer>,
}

impl Connected {
    pub(super) fn is_global(&self) -> bool {
        self.kind == SourceKind::Global
    }

    /// Whether it is read once, as stdio is.
    pub(super) fn is_pipe(&self) -> bool {
        !self.streamer.capabilities().has(Capability::Replay)
    }

    /// Whether it is a pipe that is told of each message whose effects are committed.
    pub(super) fn takes_acks(&self) -> bool {
        let can = self.streamer.capabilities();
        self.is_pipe() && (can.has(Capability::Acknowledgements) || can.has(Capability::Sessions))
    }

    pub(super) fn pipe(&self) -> Option<Pipe> {
        self.streamer.backend().address().pipe().cloned()
    }

    /// Whether both take from one input, which a single consumer has to read to keep its order.
    pub(super) fn shares_input_with(&self, other: &SeaStreamer) -> bool {
        let (ours, theirs) = (self.streamer.backend(), other.backend());
        let is_same = match (ours.address().pipe(), theirs.address().pipe()) {
            (Some(Pipe::Shared(..)), Some(Pipe::Shared(..))) => true,
            (None, None) => ours.address().shares_connection_with(theirs.address()),
            _ => false,
        };
        is_same && self.is_pipe() && !self.takes_acks()
    }

    /// If it `may_wait`, that is for a stream that does not exist yet, and is not to be read to an end.
    pub(super) async fn shard_count(&self, may_wait: bool) -> Result<u32> {
        let (backend, mut has_warned) = (self.streamer.backend(), false);
        let assumed = backend.address().url().option("shards")?;
        loop {
            match backend
                .shard_counts(std::slice::from_ref(&self.stream), assumed)
                .await?
                .pop()
                .flatten()
            {
                _ if self.is_pipe() => return Ok(1),
                Some(count) => return Ok(count),
                None if self.subscription.until.is_some() || !may_wait => {
                    return Err(backend.address().no_such_stream(&self.stream));
                }
                None if std::mem::replace(&mut has_warned, true) => {
                    tokio::time::sleep(Duration::from_millis(200)).await
                }
                None => tracing::warn!(
                    "stream {:?} does not exist on {}; waiting for it",
                    self.stream,
                    self.streamer.server()
                ),
            }
        }
    }

    fn problem(&self) -> Option<&'static str> {
        let Subscription { work_queue, auto_ack, assign, until, .. } = &self.subscription;
        if *work_queue || *auto_ack || assign.is_some() {
            Some(
                "a topology reads whole streams in order; remove balance=messages, ack=auto and assign=",
            )
        } else if self.is_global()
            && (self.takes_acks() || self.streamer.backend().forgets_what_is_read())
        {
            Some(
                "a global table is read whole at each start, and this source forgets what has been read",
            )
        } else if matches!(until, Some(Until::Time(time)) if !time.remaining().is_zero())
            && !self.is_pipe()
        {
            Some("a topology's until= must be end, a sequence, or a time that has passed")
        } else {
            None
        }
    }
}

impl Connections {
    pub(super) async fn make(graph: &Graph, application: &mut Application) -> Result<Self> {
        let (mut inputs, mut sinks) = (Vec::new(), Vec::new());
        for (id, node) in graph.nodes.iter().enumerate() {
            match &node.role {
                Role::Source(url, kind) => inputs.push((id, *kind, url)),
                Role::Sink(url) => sinks.push((id, url)),
                _ => {}
            }
        }
        let urls =
            inputs.iter().map(|(.., url)| url.parse()).collect::<Result<Vec<StreamUrl>>>()?;
        application.take_options_of(&urls)?;
        if let OnFailure::DeadLetter(url) = &application.on_failure {
            sinks.push((DEAD_LETTERS, url));
        }
        let registry = application.own.added_to(
            &application.registry,
            inputs.iter().map(|(.., url)| *url),
            sinks.iter().map(|(_, url)| *url),
        )?;
        let mut outputs = Vec::new();
        for (id, url) in sinks {
            outputs.push((id, registry.connect(url).await?, false));
        }
        let mut sources = Vec::new();
        for ((node, kind, _), url) in inputs.into_iter().zip(urls) {
            let streamer = registry.connect_url(url).await?;
            let options = application
                .name
                .iter()
                .fold(application.options.clone(), |options, name| options.group(name));
            let mut subscription =
                Subscription::of(&*streamer.backend(), options.health(&application.health))?;
            if !subscription.group.is_empty() {
                application.name.get_or_insert_with(|| subscription.group.clone());
            }
            if kind == SourceKind::Global {
                (subscription.from, subscription.until) = (Position::Earliest, None);
            }
            sources.push(Connected {
                node,
                kind,
                stream: streamer.url_stream()?,
                streamer,
                subscription,
            });
        }
        if let Some((_, letters, _)) = outputs.iter().find(|(node, ..)| *node == DEAD_LETTERS) {
            let logs = sources.iter().filter(|source| !source.is_pipe());
            let read =
                logs.map(|source| (source.streamer.server(), &source.subscription.streams[..]));
            check_is_no_input(&letters.server(), &letters.url_stream()?, read)?;
        }
        let mut connections = Self { sources, outputs, state_server: None };
        connections.check_sources()?;
        connections.check_outputs()?;
        connections
            .find_state_server(application, graph.nodes.iter().any(|node| node.store.is_some()))
            .await?;
        if let Some(obstacle) = connections
            .obstacle_to_exactly_once()
            .filter(|_| application.guarantee == Guarantee::ExactlyOnce)
        {
            return Err(refusal_of_exactly_once(&obstacle));
        }
        Ok(connections)
    }

    /// The numbers of shards that the sources have now.
    pub(super) async fn counts(&self, may_wait: bool) -> Result<Counts> {
        let mut counts = Counts::new();
        for source in &self.sources {
            counts.insert(source.node, source.shard_count(may_wait).await?);
        }
        Ok(counts)
    }

    fn check_sources(&self) -> Result<()> {
        let mut names = HashSet::new();
        for source in &self.sources {
            let is_repeated = !names.insert((source.is_global(), &source.stream));
            let repeated = is_repeated.then_some(
                "two sources have this name; read a stream once, and use the result twice",
            );
            source
                .problem()
                .or(repeated)
                .map_or(Ok(()), |problem| Err(wrong(problem).with_stream(&source.stream)))?;
        }
        let pairs =
            self.sources.iter().flat_map(|one| self.sources.iter().map(move |other| (one, other)));
        for (one, other) in pairs.filter(|(one, other)| one.shares_input_with(&other.streamer)) {
            if one.is_global() != other.is_global() {
                return Err(wrong(
                    "a global table is read to its end first, so it cannot share stdin with a stream; read it from a \
                     file, as in stdio:///airports?file=airports.ndjson",
                ));
            }
            if let Some(Pipe::Shared(option, _)) = one.pipe().filter(|_| one.pipe() != other.pipe())
            {
                return Err(wrong(format!("the sources on stdin differ in {option}=")));
            }
        }
        Ok(())
    }

    fn check_outputs(&self) -> Result<()> {
        for (_, output, _) in &self.outputs {
            let sources =
                self.sources.iter().map(|source| (&source.streamer, &source.subscription));
            let feedback = Feedback::new(output, sources);
            output.backend().address().streams().iter().try_for_each(|it| feedback.check(it))?;
        }
        Ok(())
    }

    async fn find_state_server(
        &mut self,
        application: &Application,
        has_stores: bool,
    ) -> Result<()> {
        let has_transactions =
            |streamer: &SeaStreamer| streamer.capabilities().has(Capability::Transactions);
        let streamer = match &application.state {
            Some(url) => Some(application.registry.connect(url).await?),
            None => {
                self.outputs.iter().map(|(_, streamer, _)| streamer.clone()).find(has_transactions)
            }
        };
        let grouped = self
            .sources
            .iter()
            .find(|source| !source.is_global() && source.subscription.mode != Mode::RealTime);
        let (name, streamer) = match (grouped, streamer) {
            (_, Some(streamer)) if !has_transactions(&streamer) => {
                return Err(wrong(
                    "state= needs a server with transactions, such as sqlite://state.db",
                ));
            }
            (None, _) if application.state.is_some() => {
                return Err(wrong("state= needs a name to keep it under; add group=NAME"));
            }
            (Some(source), Some(streamer)) => (source.subscription.group.clone(), streamer),
            _ => {
                if self.sources.iter().any(|it| it.streamer.backend().forgets_what_is_read()) {
                    return Err(wrong(
                        "a captured table's server holds its changes until a position is stored; add group=NAME, and \
                         state=URL unless an output has transactions",
                    ));
                }
                let is_missed = |source: &Connected| match source.takes_acks() {
                    true => has_stores,
                    false => !source.is_global() && !source.is_pipe(),
                };
                if self.sources.iter().any(is_missed) {
                    let remedy = if grouped.is_some() {
                        "no output can keep them; add state=URL"
                    } else {
                        "there is no group; add group=NAME"
                    };
                    tracing::warn!(
                        "state and positions are thrown away at the end, because {remedy}"
                    );
                }
                return Ok(());
            }
        };
        let mut state_server = self.state_server_on(&name, &streamer)?;
        if application.state.is_none() && application.guarantee != Guarantee::ExactlyOnce {
            state_server = self.earlier_state_server(&state_server).await?.unwrap_or(state_server);
        }
        for (_, output, is_on_state_server) in &mut self.outputs {
            *is_on_state_server = share_a_connection(output, &state_server.streamer);
        }
        self.state_server = Some(state_server);
        Ok(())
    }

    fn state_server_on(&self, name: &str, streamer: &SeaStreamer) -> Result<StateServer> {
        let (mut streams, mut backends) = (Vec::new(), Vec::new());
        for (_, output, _) in &self.outputs {
            if share_a_connection(output, streamer) {
                let shards = output.backend().address().url().option("shards")?;
                streams.push((output.url_stream()?, shards));
                backends.push(output.backend());
            }
        }
        let outputs =
            backends.iter().zip(&streams).map(|(backend, (name, _))| (&**backend, name.clone()));
        let tables = tables_among(outputs)?;
        Ok(StateServer { name: name.to_owned(), streamer: streamer.for_state(), streams, tables })
    }

    /// The state stays where it is when a new version puts an output on another server first.
    async fn earlier_state_server(&self, first: &StateServer) -> Result<Option<StateServer>> {
        let mut servers = HashSet::from([first.streamer.server()]);
        let mut others = Vec::new();
        for (_, output, _) in &self.outputs {
            if output.capabilities().has(Capability::Transactions)
                && servers.insert(output.server())
            {
                others.push(self.state_server_on(&first.name, output)?);
            }
        }
        if others.is_empty()
            || has_state(&first.streamer, &first.name, &first.task_options()).await?
        {
            return Ok(None);
        }
        for other in others {
            match has_state(&other.streamer, &other.name, &other.task_options()).await {
                Ok(true) => return Ok(Some(other)),
                Err(error) if error.is_retryable() => return Err(error),
                // A server that will not open a task for these outputs cannot have kept their state.
                _ => {}
            }
        }
        Ok(None)
    }

    fn obstacle_to_exactly_once(&self) -> Option<String> {
        let mut streams = self.sources.iter().filter(|source| !source.is_global());
        if let Some(obstacle) = streams.find_map(|source| obstacle_in_input(&source.streamer)) {
            return Some(obstacle);
        }
        let Some(state_server) = &self.state_server else {
            return Some("needs a group, and an output with transactions".into());
        };
        let (_, stray, _) =
            self.outputs.iter().find(|(.., is_on_state_server)| !is_on_state_server)?;
        Some(format!(
            "needs all outputs on the state's server, {}, with the same credentials and options, and one on {} is not",
            state_server.streamer.server(),
            stray.server()
        ))
    }
}
