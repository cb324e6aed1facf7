//! Waits for new entries in keys that one blocking read may not be able to cover.

use std::{collections::HashMap, future::poll_fn, sync::Arc, task::Poll, time::Duration};

use futures::future::BoxFuture;
use sea_streamer_types::Result;

use super::{BLOCK_MILLIS, Link, Server};
use crate::wire::Pipeline;

/// A blocking read takes a connection for each slot. With more slots than this, they are polled.
const MOST_CONNECTIONS: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Watcher {
    server: Arc<Server>,
    by_keys: HashMap<Vec<String>, Watch>,
}

/// A read goes on between calls, because only closing its connection could end it.
struct Watch {
    link: Link,
    read: Option<BoxFuture<'static, Result<()>>>,
}

impl Watcher {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        Self { server, by_keys: HashMap::new() }
    }

    /// Returns when a key may have an entry after its ID, and at the latest after a blocking read's time.
    pub(crate) async fn wait(&mut self, keys_and_ids: Vec<(String, String)>) -> Result<()> {
        let groups = self.server.by_slot(keys_and_ids, |(key, _)| key);
        let mut earlier = std::mem::take(&mut self.by_keys);
        if !(1..=MOST_CONNECTIONS).contains(&groups.len()) {
            tokio::time::sleep(POLL_INTERVAL).await;
            return Ok(());
        }
        for group in groups {
            let (keys, ids): (Vec<_>, Vec<_>) = group.into_iter().unzip();
            let fresh = || Watch { link: Link::new(self.server.clone()), read: None };
            let mut watch = earlier.remove(&keys).unwrap_or_else(fresh);
            watch.read.get_or_insert_with(|| {
                let (link, mut read) = (watch.link.clone(), Pipeline::new().sieved());
                read.cmd(("XREAD", ("COUNT", 1), ("BLOCK", BLOCK_MILLIS), "STREAMS"))
                    .keys(&keys)
                    .arg(ids);
                Box::pin(async move { link.one(&read).await.map(drop) })
            });
            self.by_keys.insert(keys, watch);
        }
        drop(earlier);
        poll_fn(|cx| {
            let mut outcome = Poll::Pending;
            for Watch { read, .. } in self.by_keys.values_mut() {
                if let Some(Poll::Ready(result)) = read.as_mut().map(|read| read.as_mut().poll(cx))
                {
                    *read = None;
                    if !matches!(outcome, Poll::Ready(Err(_))) {
                        outcome = Poll::Ready(result);
                    }
                }
            }
            outcome
        })
        .await
    }
}
