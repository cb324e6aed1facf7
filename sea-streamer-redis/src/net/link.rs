//! Sends each command of a pipeline to the node that has its key.
//!
//! Only a command that a node has redirected, and so has not run, is sent a second time here.

use std::{collections::BTreeMap, io, sync::Arc, time::Instant};

use futures::future::BoxFuture;
use sea_streamer_types::{Error, Result};

use super::{
    Node, Server,
    connection::Parser,
    dial::{Pool, lost},
    durability::Durability,
    requests::Request,
};
use crate::wire::{Confirm, Pipeline, Reply, Unit};

const MOST_REDIRECTIONS: usize = 5;

/// Connections to each node, shared by its clones. What is sent to one node stays in order, except that
/// sieved pipelines have a connection of their own.
#[derive(Clone)]
pub(crate) struct Link {
    server: Arc<Server>,
    pool: Arc<Pool>,
}

/// A pipeline that is on its way.
pub(crate) struct Sent {
    link: Link,
    commands: Arc<redis::Pipeline>,
    units: Vec<Unit>,
    confirm: Option<(Confirm, Durability)>,
    budget: Option<usize>,
    legs: Vec<Leg>,
}

/// The places of the units for a node, each with whether it follows an `ASK`.
type Stops = Vec<(usize, bool)>;

struct Leg {
    node: Node,
    stops: Stops,
    sent: Instant,
    answer: BoxFuture<'static, io::Result<Vec<Reply>>>,
}

impl Link {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        Self { pool: Arc::new(Pool::new(server.dialer.clone())), server }
    }

    /// Queues the commands behind all earlier ones.
    ///
    /// # Errors
    /// Nothing was sent.
    pub(crate) async fn start(&self, pipeline: Pipeline) -> Result<Sent> {
        let routes = self.server.topology.routes().await;
        let mut plan = BTreeMap::<Node, Stops>::new();
        let stops = (0..pipeline.units.len()).map(|place| (place, false));
        if self.server.topology.is_cluster {
            for (stop, unit) in stops.zip(&pipeline.units) {
                let node =
                    routes.node(unit.slot.unwrap_or(0)).map_err(|error| self.failed(error))?;
                plan.entry(node.clone()).or_default().push(stop);
            }
        } else if !pipeline.units.is_empty() {
            plan.insert(routes.node(0)?.clone(), stops.collect());
        }
        let mut sent = Sent {
            link: self.clone(),
            confirm: pipeline.confirm.zip(Durability::of(&self.server.options)),
            commands: Arc::new(pipeline.commands),
            units: pipeline.units,
            budget: pipeline.budget,
            legs: Vec::new(),
        };
        sent.dispatch(plan).await?;
        Ok(sent)
    }

    /// One result for each command or transaction.
    ///
    /// # Errors
    /// Any of the commands may have run.
    pub(crate) async fn once(&self, pipeline: Pipeline) -> Result<Vec<Reply>> {
        self.start(pipeline).await?.replies().await
    }

    /// For commands that may run twice: a connection that died while idle shows only when used.
    pub(crate) async fn run(&self, pipeline: &Pipeline) -> Result<Vec<Reply>> {
        match self.start(pipeline.clone()).await?.replies().await {
            Err(error) if error.is_retryable() => self.once(pipeline.clone()).await,
            replies => replies,
        }
    }

    /// [`run`](Self::run) for a pipeline of one command.
    pub(crate) async fn one(&self, pipeline: &Pipeline) -> Result<Reply> {
        self.run(pipeline).await?.pop().unwrap_or_default().ok()
    }

    /// [`run`](Self::run) for commands that need only succeed.
    pub(crate) async fn all_ok(&self, pipeline: &Pipeline) -> Result<()> {
        self.run(pipeline).await?.into_iter().try_for_each(|reply| reply.ok().map(drop))
    }

    pub(crate) async fn primaries(&self) -> Vec<Node> {
        self.server.topology.invalidate();
        self.server.topology.routes().await.primaries().into_iter().cloned().collect()
    }

    /// [`one`](Self::one) for a command without a key.
    pub(crate) async fn one_on(&self, node: &Node, pipeline: &Pipeline) -> Result<Reply> {
        let replies = self.pool.ask(node, pipeline).await;
        replies
            .and_then(|mut replies| replies.pop().unwrap_or_default().ok())
            .map_err(|error| self.failed(error))
    }

    fn failed(&self, error: Error) -> Error {
        if error.is_retryable() {
            self.server.topology.invalidate();
        }
        error.with_server(self.server.address.server())
    }
}

impl Sent {
    async fn dispatch(&mut self, plan: BTreeMap<Node, Stops>) -> Result<()> {
        let mut connections = Vec::with_capacity(plan.len());
        for node in plan.keys() {
            let connection = self.link.pool.connection(node, Parser::for_budget(self.budget)).await;
            connections.push(connection.map_err(|error| self.link.failed(error))?);
        }
        for ((node, stops), connection) in plan.into_iter().zip(connections) {
            let request = Request { commands: self.commands(&stops), budget: self.budget };
            let answer = Box::pin(connection.send(request).await);
            self.legs.push(Leg { node, stops, sent: Instant::now(), answer });
        }
        Ok(())
    }

    /// What to send to one node.
    fn commands(&self, stops: &Stops) -> Arc<redis::Pipeline> {
        let asks = stops.iter().any(|(_, is_asking)| *is_asking);
        if stops.len() == self.units.len() && !asks && self.confirm.is_none() {
            return self.commands.clone();
        }
        let mut commands = redis::pipe();
        for &(place, is_asking) in stops {
            if is_asking {
                commands.cmd("ASKING");
            }
            let unit = &self.units[place].commands;
            for command in self.commands.cmd_iter().skip(unit.start).take(unit.len()) {
                commands.add_command(command.clone());
            }
        }
        if let (Some((confirm, durability)), Some(&(place, is_asking))) =
            (self.confirm, stops.first())
        {
            let mut tail = Pipeline::new();
            if confirm == Confirm::Reads {
                if is_asking {
                    tail.cmd("ASKING");
                }
                Durability::barrier(&mut tail, self.units[place].slot.unwrap_or(0));
            }
            durability.wait(&mut tail);
            tail.commands.cmd_iter().for_each(|command| _ = commands.add_command(command.clone()));
        }
        Arc::new(commands)
    }

    /// One result for each command or transaction.
    ///
    /// # Errors
    /// Any of the commands may have run.
    pub(crate) async fn replies(mut self) -> Result<Vec<Reply>> {
        let mut results: Vec<_> = self.units.iter().map(|_| None).collect();
        for round in 0..=MOST_REDIRECTIONS {
            let mut plan = BTreeMap::<Node, Stops>::new();
            for leg in std::mem::take(&mut self.legs) {
                self.land(leg, &mut results, &mut plan).await?;
            }
            plan.values_mut().for_each(|stops| stops.sort_unstable());
            // What cannot be sent on keeps its redirection as its result.
            if plan.is_empty() || round == MOST_REDIRECTIONS || self.dispatch(plan).await.is_err() {
                break;
            }
        }
        Ok(results.into_iter().map(Option::unwrap_or_default).collect())
    }

    async fn land(
        &mut self,
        leg: Leg,
        results: &mut [Option<Reply>],
        redirected: &mut BTreeMap<Node, Stops>,
    ) -> Result<()> {
        let Link { server, pool } = &self.link;
        let answer = leg.answer.await.map_err(|cause| self.link.failed(lost(&leg.node, cause)))?;
        server.distance.note(leg.sent.elapsed());
        let mut replies = answer.into_iter();
        let mut has_served = false;
        for (place, is_asking) in leg.stops {
            let mut own =
                replies.by_ref().take(usize::from(is_asking) + self.units[place].commands.len());
            let mut result = own.next().unwrap_or_default();
            // The first refusal is the reason that `EXEC` does not give.
            own.for_each(|later| {
                if result.error().is_none() {
                    result = later;
                }
            });
            let Some(refusal) = result.refusal() else {
                (has_served, results[place]) = (true, Some(result));
                continue;
            };
            let target =
                refusal.redirection().and_then(|(host, port)| leg.node.names(host, port.into()));
            let is_asking = refusal.code() == "ASK";
            if refusal.code() == "READONLY" {
                // After a failover, a new connection to the same name may reach the new primary.
                pool.forget(&leg.node);
            }
            if result.error().is_some_and(Error::is_retryable) && !is_asking {
                server.topology.invalidate();
            }
            if let Some(node) = target.filter(|_| server.topology.is_cluster) {
                redirected.entry(node).or_default().push((place, is_asking));
            }
            results[place] = Some(result.on_server(server.address.server()));
        }
        let Some((_, durability)) = self.confirm.filter(|_| has_served) else { return Ok(()) };
        let waited = replies.try_fold(Reply::default(), |_, reply| reply.ok());
        waited.and_then(|reply| durability.check(reply)).map_err(|error| self.link.failed(error))
    }
}
