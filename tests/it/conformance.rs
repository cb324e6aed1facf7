//! The conformance suite on every backend.

use std::{
    fmt::Debug,
    sync::{Arc, Mutex, Weak},
};

use sea_streamer::{
    SeaStreamer, Streamer,
    backend::Backend,
    stdio::{StdioOptions, StdioStreamer},
};
use sea_streamer_testkit::{
    conformance_tests,
    servers::{self, Certificates, Mosquitto, RedisCluster, RedisServer},
};

use crate::support::{PASSWORD, documented_redis_user};

/// What it writes comes back as its input.
async fn looped_stdio(url: &str) -> StdioStreamer {
    let (input, output) = std::io::pipe().unwrap();
    StdioStreamer::with_io(url.parse().unwrap(), StdioOptions::new(), input, output).unwrap()
}

async fn connect(url: String) -> SeaStreamer {
    SeaStreamer::connect(&url).await.unwrap()
}

mod stdio_log {
    super::conformance_tests!(super::looped_stdio("stdio://"), []);
}

mod stdio_json {
    super::conformance_tests!(super::looped_stdio("stdio://?format=json"), []);
}

mod redis {
    use super::*;
    conformance_tests!(
        connect(servers::redis_url()),
        [Replay, Positions, Shards, WorkQueue, Admin, RetentionByCount, Transactions]
    );
}

mod redis_resp3_without_idempotence {
    use super::*;
    conformance_tests!(
        connect(servers::redis_url() + "/1?resp3=true&idempotent=false"),
        [Replay, Positions, Shards, WorkQueue, Admin, RetentionByCount, Transactions]
    );
}

/// Servers that tests share for as long as any is using them, and their URL.
struct Shared<T>(Mutex<Weak<(T, String)>>);

#[derive(Debug)]
struct Borrowing<T>(SeaStreamer, #[expect(dead_code, reason = "keeps the servers")] Arc<T>);

impl<T: Debug + Send + Sync> Streamer for Borrowing<T> {
    fn backend(&self) -> Arc<dyn Backend> {
        self.0.backend()
    }
}

impl<T> Shared<T> {
    async fn connect(&self, start: fn() -> (T, String)) -> Borrowing<(T, String)> {
        let servers = {
            let mut slot = self.0.lock().unwrap();
            let servers = slot.upgrade().unwrap_or_else(|| Arc::new(start()));
            *slot = Arc::downgrade(&servers);
            servers
        };
        Borrowing(connect(servers.1.clone()).await, servers)
    }
}

mod redis_cluster {
    use super::*;

    static CLUSTER: Shared<RedisCluster> = Shared(Mutex::new(Weak::new()));

    fn start() -> (RedisCluster, String) {
        let cluster = RedisCluster::start(0, &[]);
        let url = cluster.url();
        (cluster, url)
    }

    conformance_tests!(
        CLUSTER.connect(start),
        [Replay, Positions, Shards, WorkQueue, Admin, RetentionByCount, Transactions]
    );
}

/// This also shows that the manual's list of commands is complete.
mod redis_over_tls_as_the_documented_user {
    use super::*;

    static SERVER: Shared<(RedisServer, Certificates)> = Shared(Mutex::new(Weak::new()));

    fn start() -> ((RedisServer, Certificates), String) {
        let (certificates, user) = (Certificates::generate(), documented_redis_user("~*"));
        let user: Vec<_> = user.iter().map(String::as_str).collect();
        let (server, url) = crate::redis_security::with_tls(&certificates, "server", &user);
        let [ca, client] = ["ca.crt", "client.pem"].map(|file| certificates.path(file));
        let url = url.replace("//", &format!("//app:{PASSWORD}@")).replace("=3s", "=30s");
        ((server, certificates), format!("{url}&tls_ca={ca}&tls_cert={client}"))
    }

    conformance_tests!(
        SERVER.connect(start),
        [Replay, Positions, Shards, WorkQueue, Admin, RetentionByCount, Transactions]
    );
}

mod kafka {
    use super::*;
    conformance_tests!(
        connect(servers::kafka_url()),
        [Replay, Positions, Shards, Admin, Compaction, Replication, Transactions]
    );
}

mod sqlite {
    use super::*;
    conformance_tests!(
        connect(crate::support::sqlite_url()),
        [Replay, Positions, Shards, WorkQueue, Admin, Compaction, RetentionByCount, Transactions]
    );
}

mod postgres {
    use super::*;

    static DATABASE: std::sync::LazyLock<String> = std::sync::LazyLock::new(servers::postgres_url);

    conformance_tests!(
        connect(DATABASE.clone()),
        [Replay, Positions, Shards, WorkQueue, Admin, Compaction, RetentionByCount, Transactions]
    );
}

mod memory {
    use super::*;
    conformance_tests!(
        connect("memory://conformance".into()),
        [Replay, Positions, Shards, WorkQueue, Admin, Compaction, RetentionByCount, Transactions]
    );
}

mod mqtt {
    use super::*;

    static BROKER: Shared<Mosquitto> = Shared(Mutex::new(Weak::new()));

    fn start() -> (Mosquitto, String) {
        // With its stock limit, the broker drops what a subscriber has not kept up with.
        let broker = Mosquitto::start("max_queued_messages 0");
        let url = broker.url();
        (broker, url)
    }

    conformance_tests!(BROKER.connect(start), [Sessions]);
}

mod the_four_traits_alone {
    super::conformance_tests!(
        async { crate::traits::Broker::default().adapted() },
        [Acknowledgements]
    );
}

/// The first step of a new backend, at which the suite must already be passable.
mod replay_alone {
    use sea_streamer::{
        Capabilities, Capability, Position, Result, ShardId, StreamName, backend::*,
    };

    use super::*;

    #[derive(Clone, Debug)]
    struct ReplayAlone(Arc<dyn Backend>);

    impl Streamer for ReplayAlone {
        fn backend(&self) -> Arc<dyn Backend> {
            Arc::new(self.clone())
        }
    }

    #[async_trait]
    impl Backend for ReplayAlone {
        fn address(&self) -> &Address {
            self.0.address()
        }

        fn capabilities(&self) -> Capabilities {
            Capabilities::of(&[Capability::Replay])
        }

        async fn shard_counts(
            &self,
            streams: &[StreamName],
            assumed: Option<u32>,
        ) -> Result<Vec<Option<u32>>> {
            self.0.shard_counts(streams, assumed).await
        }

        async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
            self.0.writer(settings).await
        }

        async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
            self.0.locate(shards, position).await
        }

        async fn reader(&self, subscription: &Subscription) -> Result<Box<dyn Reader>> {
            self.0.reader(subscription).await
        }
    }

    conformance_tests!(
        async { ReplayAlone(connect("memory://replay-alone".into()).await.backend()) },
        [Replay]
    );
}
