//! From a URL to a server whose kind and version are known.

use std::sync::Arc;

use sea_streamer_types::{
    Error, ErrorKind, Result, StreamUrl, backend::Address, internal::Distance,
};

use super::{
    Node,
    cluster::{Cluster, first_answer},
    dial::{Dialer, Pool, load_tls},
    location::Location,
    routes::Routing,
    sentinel::Sentinels,
    topology::{Authority, Topology},
};
use crate::{
    RedisOptions,
    options::{self, Credentials},
    slot::{self, Slot},
    wire::{Pipeline, Reply},
};

const OLDEST_VERSION: (u32, u32) = (7, 0);
const OLDEST_WITH_WAITAOF: (u32, u32) = (7, 2);

pub(crate) struct Server {
    pub(crate) address: Address,
    pub(crate) options: RedisOptions,
    pub(crate) distance: Distance,
    pub(super) dialer: Arc<Dialer>,
    pub(super) topology: Arc<Topology>,
}

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

impl Server {
    pub(crate) async fn connect(url: StreamUrl, options: RedisOptions) -> Result<Self> {
        let location = Location::of(&url)?;
        let (has_tls, database) = (location.has_tls, location.database);
        let address = Address::new(url, location.segments, options::NAMES, |_| false)?;
        let url = address.url();
        let options = options.overridden_by(url, has_tls)?;

        let usual_port = if options.sentinel.is_some() { 26379 } else { 6379 };
        let seeds = location.seeds(url, usual_port);
        let hosts: Vec<_> = seeds.iter().map(Node::to_string).collect();
        let mut name = format!("{}://{}", url.scheme(), hosts.join(","));
        name.extend(database.map(|number| format!("/{number}")));
        name.extend(options.sentinel.as_ref().map(|primary| format!("?sentinel={primary}")));

        let found = find(has_tls, seeds, database, &options).await;
        let (dialer, topology) = found.map_err(|error| error.with_server(&name))?;
        let (address, distance) = (address.with_server(name), Distance::default());
        Ok(Self { address, options, distance, dialer, topology })
    }

    /// Whether each command has to keep to one hash slot.
    pub(crate) fn has_slots(&self) -> bool {
        self.topology.is_cluster || self.options.proxy
    }

    /// Divides `items` into the groups whose keys one command may use together.
    pub(crate) fn by_slot<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        key: impl Fn(&T) -> &str,
    ) -> Vec<Vec<T>> {
        let mut groups = std::collections::BTreeMap::<Slot, Vec<T>>::new();
        for item in items {
            let slot = if self.has_slots() { slot::of(key(&item)) } else { 0 };
            groups.entry(slot).or_default().push(item);
        }
        groups.into_values().collect()
    }
}

async fn find(
    has_tls: bool,
    seeds: Vec<Node>,
    database: Option<u32>,
    options: &RedisOptions,
) -> Result<(Arc<Dialer>, Arc<Topology>)> {
    let tls = if has_tls { Some(load_tls(options).await?) } else { None };
    let routing = Routing::default();
    let dialer = |credentials: &Credentials, database, needs_primary| {
        let (tls, options, routing) = (tls.clone(), options.clone(), routing.clone());
        Arc::new(Dialer {
            tls,
            credentials: credentials.clone(),
            database,
            needs_primary,
            options,
            routing,
        })
    };
    let to_data = dialer(&options.credentials, database, options.sentinel.is_some());
    let pool = Pool::new(to_data.clone());

    if let Some(name) = &options.sentinel {
        let sentinels =
            Sentinels::new(dialer(&options.sentinel_credentials, None, false), seeds, name.clone());
        let topology = Topology::learn(routing, Authority::Sentinels(sentinels)).await?;
        inspect(&pool, topology.routes().await.node(0)?, options).await?;
        return Ok((to_data, topology));
    }
    let (node, mode) = first_answer(&seeds, |node| inspect(&pool, node, options)).await?;
    let authority = match mode.as_str() {
        "cluster" => Authority::Cluster(Cluster::new(to_data.clone(), seeds)),
        "sentinel" => {
            return Err(wrong(format!(
                "{node} is a sentinel; name its primary with sentinel=NAME"
            )));
        }
        _ if seeds.len() > 1 => {
            return Err(wrong(format!(
                "several hosts are for a cluster or for sentinels, but {node} is a standalone server"
            )));
        }
        _ => Authority::Standalone(node),
    };
    Ok((to_data, Topology::learn(routing, authority).await?))
}

/// Refuses a version that is too old, and returns the mode.
async fn inspect(pool: &Pool, node: &Node, options: &RedisOptions) -> Result<(Node, String)> {
    // Every user may say HELLO, but Redis before 6 and some proxies know only INFO.
    let hello = pool.ask(node, Pipeline::new().cmd("HELLO")).await?.pop().unwrap_or_default();
    let (version, mode) = match hello.fields() {
        Ok(mut fields) => {
            (fields.take("version").text()?, fields.take("mode").text().unwrap_or_default())
        }
        Err(_) => {
            let info = pool.ask(node, Pipeline::new().cmd(("INFO", "server"))).await?.pop();
            let info = info.map(Reply::text).and_then(Result::ok).unwrap_or_default();
            let field =
                |name| info.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
            (field("redis_version:").to_owned(), field("redis_mode:").to_owned())
        }
    };
    check_version(&version, options).map(|()| (node.clone(), mode))
}

/// A server that does not tell is given the benefit of the doubt.
fn check_version(version: &str, options: &RedisOptions) -> Result<()> {
    let mut numbers = version.split('.').map_while(|number| number.parse().ok());
    let ((major, minor), what) = match numbers.next().zip(numbers.next()) {
        Some(found) if found < OLDEST_VERSION => (OLDEST_VERSION, ""),
        Some(found) if found < OLDEST_WITH_WAITAOF && options.wait_fsync => {
            (OLDEST_WITH_WAITAOF, " for wait_fsync=true")
        }
        _ => return Ok(()),
    };
    let message = format!("Redis {version} is too old{what}; {major}.{minor} or later is needed");
    Err(Error::new(ErrorKind::Unsupported, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_versions_are_refused_by_name() {
        let refusal = |version, fsync| {
            let checked = check_version(version, &RedisOptions::new().wait_fsync(fsync));
            checked.err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert!(refusal("6.2.14", false).contains("6.2.14 is too old; 7.0 or later"));
        assert!(refusal("7.0.15", true).contains("for wait_fsync=true; 7.2 or later"));
        assert_eq!(
            [refusal("7.0.0", false), refusal("10.0.1", true), refusal("", true)].concat(),
            ""
        );
    }
}
