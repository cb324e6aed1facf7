//! Which node has which slots.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use sea_streamer_types::{Error, ErrorKind, Result};
use tokio::sync::watch;

use super::Node;
use crate::slot::{SLOTS, Slot};

/// A node that has given its slots away in good order can still answer what it was asked.
pub(super) const LAST_WORDS: Duration = Duration::from_millis(500);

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
pub(super) struct Routing(pub(super) watch::Sender<Arc<Routes>>);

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

pub(super) fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}
