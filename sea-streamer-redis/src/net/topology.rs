//! Which node serves which slot, kept up to date through failovers and resharding.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use sea_streamer_types::Result;
use tokio::sync::Mutex;

use super::{
    Node,
    cluster::Cluster,
    routes::{Routes, Routing},
    sentinel::Sentinels,
};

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
