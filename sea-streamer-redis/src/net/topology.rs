//! Which node serves which slot, kept up to date through failovers and resharding.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use sea_streamer_types::{Error, Result};
use tokio::sync::{Mutex, watch};

use super::{Node, cluster::Cluster, dial::unavailable, sentinel::Sentinels};
use crate::slot::{SLOTS, Slot};

/// How long one node may keep us waiting before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(250);
/// A node that has given its slots away in good order can still answer what it was asked.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// The first and last slot of each range, and its primary, in order.
#[derive(Default, PartialEq)]
pub(super) struct Routes(pub(super) Vec<(Slot, Slot, Node)>);

impl Routes {
    pub(super) fn all_to(node: Node) -> Self {
        Self(vec![(0, SLOTS as Slot - 1, node)])
    }

    pub(super) fn node(&self, slot: Slot) -> Result<&Node> {
        let range = self.0.get(self.0.partition_point(|(_, last, _)| *last < slot));
        (range.filter(|(first, ..)| *first <= slot).map(|(.., node)| node))
            .ok_or_else(|| unavailable(format!("no node of the cluster serves slot {slot}")))
    }

    pub(super) fn primaries(&self) -> BTreeSet<&Node> {
        self.0.iter().map(|(.., node)| node).collect()
    }
}

/// The routes as last learnt.
#[derive(Clone, Default)]
pub(super) struct Routing(watch::Sender<Arc<Routes>>);

impl Routing {
    /// Ready when `node` has been a primary and is no more. One that froze would never say so.
    pub(super) fn retirement_of(&self, node: &Node) -> impl Future<Output = ()> + use<> {
        let (mut routes, node) = (self.0.subscribe(), node.clone());
        async move {
            let serves = |routes: &Arc<Routes>| routes.primaries().contains(&node);
            if routes.wait_for(serves).await.is_err()
                || routes.wait_for(|routes| !serves(routes)).await.is_err()
            {
                std::future::pending::<()>().await;
            }
            tokio::time::sleep(LAST_WORDS).await;
        }
    }
}

/// Who knows the routes.
pub(super) enum Authority {
    Standalone(Node),
    Sentinels(Sentinels),
    Cluster(Cluster),
}

pub(super) struct Topology {
    routing: Routing,
    authority: Mutex<Authority>,
    is_doubted: AtomicBool,
    pub(super) is_cluster: bool,
}

impl Topology {
    pub(super) async fn learn(routing: Routing, authority: Authority) -> Result<Arc<Self>> {
        let period = match authority {
            Authority::Standalone(_) => None,
            Authority::Sentinels(_) => Some(Duration::from_secs(1)),
            Authority::Cluster(_) => Some(Duration::from_secs(5)),
        };
        let topology = Arc::new(Self {
            routing,
            is_cluster: matches!(authority, Authority::Cluster(_)),
            authority: Mutex::new(authority),
            is_doubted: false.into(),
        });
        topology.refresh(&mut *topology.authority.lock().await, true).await?;
        if let Some(period) = period {
            tokio::spawn(keep_fresh(Arc::downgrade(&topology), period));
        }
        Ok(topology)
    }

    /// Has the routes looked up again before they are next used.
    pub(super) fn invalidate(&self) {
        self.is_doubted.store(true, Relaxed);
    }

    /// The old routes serve on while nobody can tell better ones.
    pub(super) async fn routes(&self) -> Arc<Routes> {
        if self.is_doubted.load(Relaxed)
            && let Ok(mut authority) = self.authority.try_lock()
        {
            self.is_doubted.store(false, Relaxed);
            _ = Box::pin(self.refresh(&mut authority, true)).await;
        }
        self.routing.0.borrow().clone()
    }

    async fn refresh(&self, authority: &mut Authority, is_doubted: bool) -> Result<()> {
        let routes = match authority {
            Authority::Standalone(node) => Ok(Routes::all_to(node.clone())),
            Authority::Sentinels(sentinels) => {
                sentinels.primary(is_doubted).await.map(Routes::all_to)
            }
            Authority::Cluster(cluster) => cluster.routes().await,
        };
        let routes =
            routes.inspect_err(|error| tracing::debug!("cannot look up the primaries: {error}"))?;
        self.routing.0.send_if_modified(|known| {
            let is_new = **known != routes;
            if !known.0.is_empty() && known.primaries() != routes.primaries() {
                let names: Vec<_> = routes.primaries().iter().map(ToString::to_string).collect();
                tracing::info!("Redis's primaries are now {}", names.join(", "));
            }
            *known = Arc::new(routes);
            is_new
        });
        Ok(())
    }
}

async fn keep_fresh(topology: Weak<Topology>, period: Duration) {
    loop {
        tokio::time::sleep(period).await;
        let Some(topology) = topology.upgrade() else { return };
        _ = topology.refresh(&mut *topology.authority.lock().await, false).await;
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
