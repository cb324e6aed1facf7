use super::{Proxy, RedisServer, free_port, redis::REPLICATION, url_of, wait_for};

const PRIMARIES: usize = 3;
const SLOTS: usize = 16_384;

/// A Redis cluster of three primaries. Clients reach each node through its proxy.
#[derive(Debug)]
#[non_exhaustive]
pub struct RedisCluster {
    /// The first three start as the primaries.
    pub nodes: Vec<RedisServer>,
    /// One for each node.
    pub proxies: Vec<Proxy>,
}

impl RedisCluster {
    /// Starts it with so many replicas for each primary, and further arguments for every node.
    pub fn start(replicas: usize, arguments: &[&str]) -> Self {
        let (mut nodes, mut proxies, mut buses) = (Vec::new(), Vec::new(), Vec::new());
        // Without replicas, taking a slow node for dead could only do harm.
        let timeout = if replicas > 0 { 2000 } else { 60_000 };
        for _ in 0..PRIMARIES * (1 + replicas) {
            let (front, bus) = (free_port(), free_port());
            let file = format!(
                "{REPLICATION}cluster-enabled yes\ncluster-port {bus}\ncluster-announce-port {front}\n\
                 cluster-announce-bus-port {bus}\ncluster-node-timeout {timeout}\n\
                 cluster-replica-validity-factor 0\ncluster-allow-replica-migration no\n"
            );
            let node = RedisServer::configured(&file, arguments);
            proxies.push(Proxy::between(front, node.port()));
            buses.push(bus);
            nodes.push(node);
        }
        for (index, node) in nodes.iter().enumerate() {
            node.order(format_args!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            if index < PRIMARIES {
                let (first, next) = (SLOTS * index / PRIMARIES, SLOTS * (index + 1) / PRIMARIES);
                node.order(format_args!("CLUSTER ADDSLOTSRANGE {first} {}", next - 1));
            }
        }
        for (index, node) in nodes.iter().enumerate() {
            for (proxy, bus) in proxies.iter().zip(&buses).take(index) {
                node.order(format_args!("CLUSTER MEET 127.0.0.1 {} {bus}", proxy.port()));
            }
        }
        for (index, node) in nodes.iter().enumerate().skip(PRIMARIES) {
            let replicate =
                format!("CLUSTER REPLICATE {}", nodes[index % PRIMARIES].ask("CLUSTER MYID"));
            wait_for("a replica to meet its primary", || node.ask(&replicate) == "OK");
        }
        let cluster = Self { nodes, proxies };
        cluster.await_health();
        cluster
    }

    /// Its URL, with every node as a seed.
    pub fn url(&self) -> String {
        url_of("redis", self.proxies.iter().map(Proxy::port))
    }

    /// Waits until all nodes agree on the slots, and every replica is in step.
    pub fn await_health(&self) {
        let view = |node: &RedisServer| {
            let (nodes, is_ok) =
                (node.ask("CLUSTER NODES"), node.ask("CLUSTER INFO").contains("cluster_state:ok"));
            let role = |line: &str| {
                let words: Vec<_> = line.split(' ').collect();
                Some((
                    words.first()?.to_string(),
                    words.get(3)?.to_string(),
                    words.get(8..)?.join(" "),
                ))
            };
            let roles = nodes.lines().map(role).collect::<Option<std::collections::BTreeSet<_>>>();
            roles
                .filter(|roles| is_ok && roles.len() == self.nodes.len() && !nodes.contains("fail"))
        };
        wait_for("the cluster to settle", || {
            let first = view(&self.nodes[0]);
            let is_settled = |node: &RedisServer| {
                view(node) == first && node.is_in_step(self.nodes.len() / PRIMARIES - 1)
            };
            first.is_some() && self.nodes.iter().all(is_settled)
        });
    }

    /// The place among the nodes of the primary that serves `key`.
    pub fn primary_of(&self, key: &str) -> usize {
        let serves =
            |node: &RedisServer| node.ask(format_args!("EXISTS {key}")).parse::<u8>().is_ok();
        self.nodes.iter().position(serves).expect("a node that serves the key")
    }

    /// The place among the nodes of a replica of the node at `primary`.
    pub fn replica_of(&self, primary: usize) -> usize {
        let sign = format!("myself,slave {}", self.nodes[primary].ask("CLUSTER MYID"));
        self.nodes
            .iter()
            .position(|node| node.ask("CLUSTER NODES").contains(&sign))
            .expect("a replica")
    }

    /// Has a replica take over from the node at `primary`, in good order.
    pub fn fail_over(&self, primary: usize) {
        let replica = &self.nodes[self.replica_of(primary)];
        replica.order("CLUSTER FAILOVER");
        wait_for("a replica to take over", || replica.is_primary());
    }

    /// Moves the slot of `key` to the next primary, key by key, and calls `meanwhile` between the steps.
    pub fn move_slot_of(&self, key: &str, mut meanwhile: impl FnMut()) {
        let (slot, place) =
            (self.nodes[0].ask(format_args!("CLUSTER KEYSLOT {key}")), self.primary_of(key));
        let primaries: Vec<_> = self
            .nodes
            .iter()
            .cycle()
            .skip(place)
            .take(self.nodes.len())
            .filter(|node| node.is_primary())
            .collect();
        let (source, target) = (primaries[0], primaries[1]);
        let [source_id, target_id] = [source, target].map(|node| node.ask("CLUSTER MYID"));
        target.order(format_args!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
        source.order(format_args!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
        loop {
            meanwhile();
            let key = source.ask(format_args!("CLUSTER GETKEYSINSLOT {slot} 1"));
            if key.is_empty() {
                break;
            }
            let answer = source
                .ask(format_args!("MIGRATE 127.0.0.1 {} {key} 0 60000 REPLACE", target.port()));
            assert!(["OK", "NOKEY"].contains(&answer.as_str()), "moving {key}: {answer}");
        }
        for node in [target, source].into_iter().chain(primaries.into_iter().skip(2)) {
            node.order(format_args!("CLUSTER SETSLOT {slot} NODE {target_id}"));
        }
        self.await_health();
    }
}
