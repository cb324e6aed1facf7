//! Reaching the right node of a standalone server, a Sentinel group or a cluster.

mod client;
mod cluster;
mod connection;
mod dial;
mod durability;
mod link;
mod location;
mod requests;
mod routes;
mod sentinel;
mod server;
mod sieving;
mod socket;
mod topology;
mod watcher;

use std::{fmt, sync::Arc};

pub(crate) use link::{Link, Sent};
pub(crate) use server::Server;
pub(crate) use watcher::Watcher;

/// The longest that any of our commands asks the server to block.
pub(crate) const BLOCK_MILLIS: u64 = 2000;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Node {
    host: Arc<str>,
    /// Without one, the host is the path of a Unix socket.
    port: Option<u16>,
}

impl Node {
    /// A node as `self` names it. One that does not know its host means the one that we reached it at.
    fn names(&self, host: &str, port: u64) -> Option<Self> {
        let host = if matches!(host, "" | "?") { self.host.clone() } else { host.into() };
        Some(Self { host, port: Some(port.try_into().ok()?) })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            None => f.write_str(&self.host),
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
        }
    }
}
