//! The servers of one run, and what can befall them. A fault is healed before the next begins.

use std::{thread::sleep, time::Duration};

use sea_streamer_testkit::servers::{
    Daemon, KafkaCluster, Postgres, Proxy, RedisCluster, RedisServer, SentinelGroup,
};

use crate::client::Names;

const DURABLE: &[&str] = &["--appendonly", "yes", "--appendfsync", "always"];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Kind {
    Redis,
    Cluster,
    Sentinel,
    Kafka,
    Postgres,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    KillServer,
    FreezeServer,
    StopServer,
    CutReplies,
    KillClient,
    FreezeClient,
    KillReplica,
    KillSentinel,
    OrderFailover,
    MoveSlot,
}

pub(crate) enum System {
    Redis(RedisServer, [Proxy; 1]),
    Cluster(RedisCluster),
    Sentinel(SentinelGroup),
    Kafka(KafkaCluster),
    Postgres(Postgres, [Proxy; 1]),
}

impl System {
    pub(crate) fn start(kind: Kind) -> Self {
        match kind {
            Kind::Redis => {
                let server = RedisServer::start(DURABLE);
                let proxy = Proxy::to(server.port());
                Self::Redis(server, [proxy])
            }
            Kind::Cluster => Self::Cluster(RedisCluster::start(1, DURABLE)),
            Kind::Sentinel => Self::Sentinel(SentinelGroup::start(DURABLE)),
            Kind::Kafka => Self::Kafka(KafkaCluster::start(3)),
            Kind::Postgres => {
                let server = Postgres::start(&[], &[]);
                let proxy = Proxy::to(server.port());
                Self::Postgres(server, [proxy])
            }
        }
    }

    /// The short timeouts make a freeze outlast some connections, whose commands then arrive late.
    pub(crate) fn url(&self, replicas: u32) -> String {
        let waits = format!("response_timeout=1s&wait_replicas={replicas}");
        match self {
            Self::Redis(_, [proxy]) => {
                format!("redis://127.0.0.1:{}?response_timeout=1s", proxy.port())
            }
            Self::Cluster(cluster) => format!("{}?{waits}", cluster.url()),
            Self::Sentinel(group) => format!("{}?sentinel=main&{waits}", group.url()),
            Self::Kafka(cluster) => format!("{}?socket.timeout.ms=10000", cluster.url()),
            Self::Postgres(_, [proxy]) => {
                format!(
                    "postgres://postgres@127.0.0.1:{}/postgres?response_timeout=2s",
                    proxy.port()
                )
            }
        }
    }

    pub(crate) fn faults(&self) -> Vec<Fault> {
        use Fault::*;
        let own: &[_] = match self {
            Self::Redis(..) | Self::Kafka(_) | Self::Postgres(..) => &[],
            Self::Cluster(_) => &[KillReplica, OrderFailover, MoveSlot],
            Self::Sentinel(_) => &[KillReplica, OrderFailover, KillSentinel],
        };
        [&[KillServer, FreezeServer, StopServer, CutReplies, KillClient, FreezeClient], own]
            .concat()
    }

    pub(crate) fn proxies(&self) -> &[Proxy] {
        match self {
            Self::Redis(_, proxy) | Self::Postgres(_, proxy) => proxy,
            Self::Cluster(cluster) => &cluster.proxies,
            Self::Sentinel(group) => &group.proxies,
            Self::Kafka(cluster) => &cluster.proxies,
        }
    }

    pub(crate) fn await_health(&self) {
        match self {
            Self::Redis(server, _) => server.await_health(),
            Self::Cluster(cluster) => cluster.await_health(),
            Self::Sentinel(group) => group.await_health(),
            Self::Kafka(cluster) => cluster.await_health(),
            Self::Postgres(server, _) => server.await_health(),
        }
    }

    /// Inflicts a fault that concerns servers alone. An outage is as often too short for a failover as not.
    pub(crate) fn suffer(&mut self, fault: Fault, random: &mut fastrand::Rng) {
        let (outage, choice) = (Duration::from_millis(random.u64(500..7000)), random.usize(..600));
        match (fault, &*self) {
            (Fault::OrderFailover, Self::Cluster(cluster)) => {
                cluster.fail_over(cluster.primary_of(&busy_key(choice)))
            }
            (Fault::OrderFailover, Self::Sentinel(group)) => group.fail_over(),
            (Fault::MoveSlot, Self::Cluster(cluster)) => {
                cluster.move_slot_of(&busy_key(choice), || sleep(Duration::from_millis(100)));
            }
            (Fault::FreezeServer, _) => {
                let victim = self.victim(fault, choice);
                victim.freeze();
                sleep(outage);
                victim.thaw();
            }
            _ => {
                let victim = self.victim(fault, choice);
                if fault == Fault::StopServer {
                    victim.stop()
                } else {
                    victim.kill()
                }
                sleep(outage);
                victim.restart();
            }
        }
    }

    fn victim(&mut self, fault: Fault, choice: usize) -> &mut Daemon {
        match self {
            Self::Redis(server, _) => server,
            Self::Postgres(server, _) => server,
            Self::Kafka(cluster) => &mut cluster.brokers[choice % 3],
            Self::Sentinel(group) => {
                if fault == Fault::KillSentinel {
                    return &mut group.sentinels[choice % 3];
                }
                let primary = group.primary().expect("a primary");
                &mut group.nodes[if fault == Fault::KillReplica { 1 - primary } else { primary }]
            }
            Self::Cluster(cluster) => {
                let primary = cluster.primary_of(&busy_key(choice));
                let place =
                    if fault == Fault::KillReplica { cluster.replica_of(primary) } else { primary };
                &mut cluster.nodes[place]
            }
        }
    }
}

/// A key of the cluster that is being written.
fn busy_key(choice: usize) -> String {
    let names = Names::on("redis");
    match choice % 6 {
        4 => format!("{}:0", names.output),
        5 => format!("{}:0", names.joint[0]),
        shard => format!("{}:{shard}", names.input),
    }
}
