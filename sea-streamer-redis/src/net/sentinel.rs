//! Asks the sentinels for their primary.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use sea_streamer_types::{Error, ErrorKind, Result};
use tokio::time::{Instant, timeout_at};

use super::{
    Node,
    dial::{Dialer, Pool},
    routes::unavailable,
};
use crate::wire::{Pipeline, Refusal, unexpected};

/// How long the others are waited for once one has answered.
const SECOND_OPINION: Duration = Duration::from_millis(200);

pub(super) struct Sentinels {
    pool: Pool,
    nodes: Vec<Node>,
    name: String,
    /// The primary, and the number of the failover that made it so.
    known: Option<(u64, Node)>,
}

impl Sentinels {
    pub(super) fn new(dialer: Arc<Dialer>, nodes: Vec<Node>, name: String) -> Self {
        Self { pool: Pool::new(dialer), nodes, name, known: None }
    }

    /// A sentinel that has been away may name an earlier primary, so the latest failover counts.
    /// Only when the one that we know is in doubt may the count have been reset.
    pub(super) async fn primary(&mut self, is_doubted: bool) -> Result<Node> {
        let mut asked: FuturesUnordered<_> = self.nodes.iter().map(|node| self.ask(node)).collect();
        let mut failure = unavailable("no sentinel is known".into());
        let mut latest = loop {
            match asked.next().await {
                Some(Ok(answer)) => break answer,
                Some(Err(error)) if failure.is_retryable() => failure = error,
                Some(Err(_)) => {}
                None => return Err(failure),
            }
        };
        let deadline = Instant::now() + SECOND_OPINION;
        while let Ok(Some(answer)) = timeout_at(deadline, asked.next()).await {
            latest = answer.into_iter().fold(latest, Ord::max);
        }
        drop(asked);
        let kept = self.known.take().filter(|(epoch, _)| *epoch > latest.0 && !is_doubted);
        Ok(self.known.insert(kept.unwrap_or(latest)).1.clone())
    }

    async fn ask(&self, sentinel: &Node) -> Result<(u64, Node)> {
        let mut pipeline = Pipeline::new();
        pipeline.cmd(("SENTINEL", "MASTER", &self.name));
        // During a failover, only this names the promoted replica.
        pipeline.cmd(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", &self.name));
        let replies =
            self.pool.ask(sentinel, &pipeline).await.map_err(|error| match error.kind() {
                ErrorKind::Unauthorized => {
                    error.context("a sentinel refused; it has its own sentinel_password=")
                }
                _ => error,
            });
        let mut replies = replies?.into_iter();
        let [state, address] = std::array::from_fn(|_| replies.next().unwrap_or_default());
        let problem = if state.is_refused(Refusal::is_unknown_primary) {
            format!("the sentinel at {sentinel} watches no primary called {:?}", self.name)
        } else if state.is_refused(Refusal::is_unknown_command) {
            format!("{sentinel} is no sentinel; list the sentinels, or remove sentinel=")
        } else {
            let epoch = state.fields()?.take("config-epoch").number()?;
            let [host, port] = address.tuple()?;
            let primary = sentinel.names(&host.text()?, port.number()?);
            return Ok((epoch, primary.ok_or_else(|| unexpected("a port"))?));
        };
        Err(Error::new(ErrorKind::Config, problem))
    }
}
