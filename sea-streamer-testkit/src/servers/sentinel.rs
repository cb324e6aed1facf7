use super::{Proxy, RedisServer, free_port, redis::REPLICATION, url_of, wait_for};

/// Sentinel's own periods, some of ten seconds, shortened so that a failover takes a few.
const HURRY: &str =
    "SENTINEL DEBUG info-period 500 ping-period 200 publish-period 300 ask-period 200";

/// A primary and a replica, which clients reach through their proxies, and three sentinels.
#[derive(Debug)]
#[non_exhaustive]
pub struct SentinelGroup {
    /// The first starts as the primary.
    pub nodes: Vec<RedisServer>,
    /// One for each node.
    pub proxies: Vec<Proxy>,
    /// They know the primary as `main`.
    pub sentinels: Vec<RedisServer>,
}

impl SentinelGroup {
    /// Starts it, with further arguments for the two nodes.
    pub fn start(arguments: &[&str]) -> Self {
        let fronts = [free_port(), free_port()];
        let node = |(index, front): (usize, &u16)| {
            let role = if index == 0 {
                String::new()
            } else {
                format!("replicaof 127.0.0.1 {}\n", fronts[0])
            };
            let node = RedisServer::configured(
                &format!("{REPLICATION}replica-announce-port {front}\n{role}"),
                arguments,
            );
            let proxy = Proxy::between(*front, node.port());
            (node, proxy)
        };
        let (nodes, proxies) = fronts.iter().enumerate().map(node).unzip();
        let file = format!(
            "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1500\n\
             sentinel failover-timeout main 3000\n",
            fronts[0]
        );
        let sentinels = (0..3).map(|_| RedisServer::configured(&file, &["--sentinel"])).collect();
        let group = Self { nodes, proxies, sentinels };
        group.await_health();
        group
    }

    /// The sentinels' URL, which still needs the option `sentinel=main`.
    pub fn url(&self) -> String {
        url_of("redis", self.sentinels.iter().map(|sentinel| sentinel.port()))
    }

    /// The place among the nodes of the first that takes itself for the primary.
    pub fn primary(&self) -> Option<usize> {
        self.nodes.iter().position(RedisServer::is_primary)
    }

    /// Has a sentinel promote the replica, while the primary goes on taking writes.
    pub fn fail_over(&self) {
        let replica = &self.nodes[1 - self.primary().expect("a primary")];
        wait_for("a failover to begin", || self.sentinels[0].ask("SENTINEL FAILOVER main") == "OK");
        wait_for("the replica to be promoted", || replica.is_primary());
    }

    /// Waits until the replica is in step, and every sentinel could promote it.
    pub fn await_health(&self) {
        self.sentinels.iter().for_each(|sentinel| sentinel.order(HURRY));
        let is_watching = |sentinel: &RedisServer, primary: usize| {
            let (master, replicas) =
                (sentinel.ask("SENTINEL MASTER main"), sentinel.ask("SENTINEL REPLICAS main"));
            master.contains(&format!("\nport\n{}\n", self.proxies[primary].port()))
                && ["flags\nmaster\n", "num-other-sentinels\n2"]
                    .iter()
                    .all(|sign| master.contains(sign))
                && ["flags\nslave\n", "master-link-status\nok"]
                    .iter()
                    .all(|sign| replicas.contains(sign))
        };
        wait_for("the sentinels to settle", || {
            self.nodes.iter().all(|node| node.is_in_step(1))
                && self.primary().is_some_and(|primary| {
                    self.sentinels.iter().all(|sentinel| is_watching(sentinel, primary))
                })
        });
    }
}
