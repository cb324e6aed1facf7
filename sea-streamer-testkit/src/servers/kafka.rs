use std::{
    path::Path,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use super::{Daemon, Proxy, free_port, from_env, url_of, wait_for};

/// Short timers let a test see a broker or a member die in seconds.
const SETTINGS: &str = "\
process.roles=broker,controller
controller.listener.names=CONTROLLER
inter.broker.listener.name=INTERNAL
log.dirs=data
log.retention.ms=-1
log.cleaner.dedupe.buffer.size=8388608
offsets.topic.num.partitions=3
transaction.state.log.num.partitions=3
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=4000
replica.lag.time.max.ms=6000
leader.imbalance.check.interval.seconds=10
";

const CLUSTER_ID: &str = "c2VhLXN0cmVhbWVyLWtpdA";

const LOGGING: &str = "\
appender.out.type=Console
appender.out.name=out
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d %p %c{1} %m%n
rootLogger.level=warn
rootLogger.appenderRef.out.ref=out
";

/// Apache Kafka brokers of one test's own, from the jars in the directory `KAFKA_JARS`.
#[derive(Debug)]
#[non_exhaustive]
pub struct KafkaCluster {
    /// Each is a controller too.
    pub brokers: Vec<Daemon>,
    /// One for each broker's plain listener.
    pub proxies: Vec<Proxy>,
}

impl KafkaCluster {
    /// Starts so many brokers. Every topic is replicated to all, and a write needs a majority.
    pub fn start(count: usize) -> Self {
        Self::launch(count, &[], "", &[], None)
    }

    /// Starts one broker with further listeners, each a name, a protocol and a port; with further
    /// lines of properties; and with further arguments for formatting its storage.
    pub fn with_listeners(
        listeners: &[(&str, &str, u16)],
        properties: &str,
        format: &[&str],
    ) -> Self {
        Self::launch(1, listeners, properties, format, None)
    }

    /// Starts one broker whose properties may name classes in the directory `plugins`.
    pub fn with_plugins(listeners: &[(&str, &str, u16)], properties: &str, plugins: &Path) -> Self {
        Self::launch(1, listeners, properties, &[], Some(plugins))
    }

    fn launch(
        count: usize,
        more: &[(&str, &str, u16)],
        properties: &str,
        format: &[&str],
        plugins: Option<&Path>,
    ) -> Self {
        let ports: Vec<[u16; 3]> =
            (0..count).map(|_| std::array::from_fn(|_| free_port())).collect();
        let voters: Vec<_> = ports
            .iter()
            .enumerate()
            .map(|(id, [.., port])| format!("{id}@127.0.0.1:{port}"))
            .collect();
        let majority = count / 2 + 1;
        let (mut formatting, mut proxies) = (Vec::new(), Vec::new());
        for (id, &[client, internal, controller]) in ports.iter().enumerate() {
            let proxy = Proxy::to(client);
            let own = [("CLIENT", client), ("INTERNAL", internal), ("CONTROLLER", controller)];
            let listeners = || {
                own.iter()
                    .map(|&(name, port)| (name, "PLAINTEXT", port))
                    .chain(more.iter().copied())
            };
            let list = |entry: &dyn Fn((&str, &str, u16)) -> String| {
                listeners().map(entry).collect::<Vec<_>>().join(",")
            };
            let advertised = |port| if port == client { proxy.port() } else { port };
            let settings = format!(
                "{SETTINGS}node.id={id}\ncontroller.quorum.voters={}\nlisteners={}\nadvertised.listeners={}\n\
                 listener.security.protocol.map={}\ndefault.replication.factor={count}\n\
                 offsets.topic.replication.factor={count}\ntransaction.state.log.replication.factor={count}\n\
                 min.insync.replicas={majority}\ntransaction.state.log.min.isr={majority}\n{properties}",
                voters.join(","),
                list(&|(name, _, port)| format!("{name}://127.0.0.1:{port}")),
                list(&|(name, _, port)| format!("{name}://127.0.0.1:{}", advertised(port))),
                list(&|(name, protocol, _)| format!("{name}:{protocol}")),
            );
            let directory = directory_with(&settings);
            let mut tool = java("kafka.tools.StorageTool", plugins);
            tool.args(["format", "-c", "node.properties", "--cluster-id", CLUSTER_ID]).args(format);
            tool.current_dir(&directory).stdout(Stdio::piped()).stderr(Stdio::piped());
            formatting.push((tool.spawn().expect("java"), client, directory));
            proxies.push(proxy);
        }
        let broker = |(tool, port, directory): (std::process::Child, _, _)| {
            let formatted = tool.wait_with_output().expect("its status");
            assert!(formatted.status.success(), "Kafka's storage was not formatted: {formatted:?}");
            let mut broker = java("kafka.Kafka", plugins);
            broker.arg("node.properties");
            Daemon::spawn(broker, port, directory)
        };
        let mut cluster = Self { brokers: formatting.into_iter().map(broker).collect(), proxies };
        cluster.brokers.iter_mut().for_each(Daemon::await_listening);
        cluster.await_health();
        cluster
    }

    /// Has one more broker join and shut down, and returns its ID. A replica that is assigned to it
    /// is never in sync.
    pub fn add_absent_broker(&self) -> usize {
        let (id, port) = (self.brokers.len(), free_port());
        let first = std::fs::read_to_string(self.brokers[0].directory().join("node.properties"));
        let first = first.expect("the first broker's properties");
        let voters = first.lines().find(|line| line.starts_with("controller.quorum.voters="));
        let directory = directory_with(&format!(
            "{SETTINGS}process.roles=broker\nnode.id={id}\n{}\nlisteners=INTERNAL://127.0.0.1:{port}\n\
             listener.security.protocol.map=INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT\n",
            voters.expect("the voters")
        ));
        // This is all that formatting does for a node that is no controller, and it spares a JVM.
        let data = directory.path().join("data");
        std::fs::create_dir(&data).expect("a directory");
        let identity = format!("version=1\ncluster.id={CLUSTER_ID}\nnode.id={id}\n");
        std::fs::write(data.join("meta.properties"), identity).expect("a file");
        let mut broker = java("kafka.Kafka", None);
        broker.arg("node.properties");
        let mut broker = Daemon::spawn(broker, port, directory);
        broker.await_listening();
        broker.stop();
        self.await_health();
        id
    }

    /// Its URL, with every broker as a seed.
    pub fn url(&self) -> String {
        url_of("kafka", self.proxies.iter().map(Proxy::port))
    }

    /// Waits until every broker tells `kcat` that all replicas of all partitions are in step.
    pub fn await_health(&self) {
        let count = self.brokers.len();
        let is_whole = |line: &str| {
            line.split_once("isrs: ")
                .is_none_or(|(_, ids)| ids.split(',').count() == count && !ids.contains(' '))
        };
        let is_content = |broker: &Daemon| {
            let seed = format!("127.0.0.1:{}", broker.port());
            let listing =
                Command::new("kcat").args(["-L", "-m", "2", "-b", &seed]).output().expect("kcat");
            let listing = String::from_utf8_lossy(&listing.stdout);
            listing.contains(&format!(" {count} brokers:")) && listing.lines().all(is_whole)
        };
        wait_for("Kafka to settle", || self.brokers.iter().all(is_content));
    }
}

fn directory_with(settings: &str) -> TempDir {
    let directory = TempDir::new().expect("a directory");
    for (name, text) in [("node.properties", settings), ("log4j2.properties", LOGGING)] {
        std::fs::write(directory.path().join(name), text).expect("a file");
    }
    directory
}

/// The quick compiler alone halves the time that a broker takes to start.
fn java(class: &str, plugins: Option<&Path>) -> Command {
    let plugins = plugins.map_or(String::new(), |path| format!(":{}", path.display()));
    let mut java = Command::new("java");
    java.args([
        "-cp",
        &format!("{}/*{plugins}", from_env("KAFKA_JARS")),
        "-Dlog4j2.configurationFile=log4j2.properties",
    ]);
    java.args(["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xms128m", "-Xmx512m", class]);
    java
}
