//! Asks a cluster for its slots.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use sea_streamer_types::{Error, Result};

use super::{
    Node,
    dial::{Dialer, Pool},
    routes::{Routes, unavailable},
};
use crate::{
    slot::Slot,
    wire::{Pipeline, Reply, unexpected},
};

pub(super) struct Cluster {
    pool: Pool,
    seeds: Vec<Node>,
    /// Whom to ask, in order.
    known: Vec<Node>,
    turn: usize,
}

impl Cluster {
    pub(super) fn new(dialer: Arc<Dialer>, seeds: Vec<Node>) -> Self {
        Self { pool: Pool::new(dialer), known: seeds.clone(), seeds, turn: 0 }
    }

    pub(super) async fn routes(&mut self) -> Result<Routes> {
        let (routes, mut members) = first_answer(&self.known, |node| self.ask(node)).await?;
        // Taking turns keeps a node that is cut off from the others from being believed for ever.
        self.turn += 1;
        members.extend(self.seeds.iter().cloned());
        members.sort();
        members.dedup();
        let first = self.turn % members.len();
        members.rotate_left(first);
        self.known = members;
        Ok(routes)
    }

    async fn ask(&self, asked: &Node) -> Result<(Routes, Vec<Node>)> {
        let replies = self.pool.ask(asked, Pipeline::new().cmd(("CLUSTER", "SLOTS"))).await;
        self.pool.forget(asked);
        let node = |reply: Reply| {
            let [host, port] = reply.tuple()?;
            asked
                .names(&host.text().unwrap_or_default(), port.number()?)
                .ok_or_else(|| unexpected("a port"))
        };
        let (mut routes, mut members) = (Vec::new(), Vec::new());
        for range in replies?.pop().unwrap_or_default().list()? {
            let mut parts = range.list()?;
            let mut slot = || {
                Slot::try_from(parts.next().unwrap_or_default().number()?)
                    .map_err(|_| unexpected("a slot"))
            };
            let (first, last) = (slot()?, slot()?);
            let nodes = parts.map(node).collect::<Result<Vec<_>>>()?;
            routes.extend(nodes.first().map(|primary| (first, last, primary.clone())));
            members.extend(nodes);
        }
        if routes.is_empty() {
            return Err(unavailable(format!("{asked} is in a cluster that has no slots assigned")));
        }
        routes.sort();
        Ok((Routes(routes), members))
    }
}

/// The first answer from any of `nodes`, which are asked in order without waiting out a dead one.
pub(super) async fn first_answer<'a, T, F: Future<Output = Result<T>>>(
    nodes: &'a [Node],
    ask: impl Fn(&'a Node) -> F,
) -> Result<T> {
    let (mut unasked, mut asked) = (nodes.iter(), FuturesUnordered::new());
    let mut failure: Option<Error> = None;
    loop {
        asked.extend(unasked.next().map(&ask));
        match tokio::time::timeout(HEAD_START, asked.next()).await {
            Ok(Some(Ok(answer))) => return Ok(answer),
            // A refusal says more than a node that is away.
            Ok(Some(Err(error))) => {
                failure = failure.filter(|known| !known.is_retryable()).or(Some(error))
            }
            Ok(None) => return Err(failure.unwrap_or(unavailable("no node is known".into()))),
            Err(_) => {}
        }
    }
}

/// How long one node may keep us waiting before the next is asked as well.
pub(super) const HEAD_START: Duration = Duration::from_millis(250);
