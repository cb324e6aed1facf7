//! The conformance suite on every backend.

use sea_streamer::{
    SeaStreamer,
    stdio::{StdioOptions, StdioStreamer},
};
use sea_streamer_testkit::{conformance_tests, servers};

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

mod memory {
    use super::*;
    conformance_tests!(
        connect("memory://conformance".into()),
        [Replay, Positions, Shards, WorkQueue, Admin, Compaction, RetentionByCount, Transactions]
    );
}
