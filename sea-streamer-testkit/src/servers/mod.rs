//! Real servers for tests, on loopback. A missing one is a failure, never a skip, and whatever is
//! started here is killed when it is dropped.

mod certificates;
mod daemon;
mod kafka;
mod mosquitto;
mod postgres;
mod proxy;
mod redis;
mod redis_cluster;
mod sentinel;

use std::{
    collections::BTreeSet,
    io,
    time::{Duration, Instant},
};

#[doc(hidden)]
pub use certificates::Certificates;
pub use daemon::Daemon;
pub use kafka::KafkaCluster;
pub use mosquitto::Mosquitto;
use parking_lot::Mutex;
pub use postgres::{Postgres, psql};
pub use proxy::Proxy;
pub use redis::RedisServer;
#[doc(hidden)]
pub use redis_cluster::RedisCluster;
#[doc(hidden)]
pub use sentinel::SentinelGroup;
use tokio::net::TcpSocket;

use crate::PATIENCE;

fn from_env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set; run scripts/test, or first `export $(scripts/servers up)`")
    })
}

/// The shared Redis server, from `REDIS_URL`.
#[doc(hidden)]
pub fn redis_url() -> String {
    from_env("REDIS_URL")
}

/// The shared Kafka cluster, from `KAFKA_URL`.
#[doc(hidden)]
pub fn kafka_url() -> String {
    from_env("KAFKA_URL")
}

/// A new database on the shared PostgreSQL server, from `POSTGRES_URL`.
#[doc(hidden)]
pub fn postgres_url() -> String {
    let (server, name) = (from_env("POSTGRES_URL"), crate::unique_name("test").replace('-', "_"));
    psql(&format!("{server}/postgres"), &format!("CREATE DATABASE {name}"));
    format!("{server}/{name}")
}

/// A loopback port that nothing listens on, and that this process has not been given before.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    // Below the range that the kernel hands to outgoing connections, so it stays free.
    let mut candidates = std::iter::repeat_with(|| fastrand::u16(15_000..30_000)).take(1000);
    let is_free = |&port: &u16| GIVEN.lock().insert(port) && try_bind(port).is_ok();
    candidates.find(is_free).expect("a free port")
}

/// It must not listen: a child that another thread is starting has a copy of the socket for a moment, which
/// would keep the server from the port, or answer in its place.
fn try_bind(port: u16) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(([127, 0, 0, 1], port).into())
}

/// Several JVMs that start at once on a busy machine need longer than anything else does.
fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < 3 * PATIENCE, "waited too long for {what}");
        std::thread::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(250)),
        );
    }
}

fn url_of(scheme: &str, ports: impl IntoIterator<Item = u16>) -> String {
    let hosts: Vec<_> = ports.into_iter().map(|port| format!("127.0.0.1:{port}")).collect();
    format!("{scheme}://{}", hosts.join(","))
}
