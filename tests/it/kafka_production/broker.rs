//! The broker, its operator, and shorthands for the cases.

use std::{io::Write, path::Path, process::Command, sync::Mutex};

use sea_streamer::shard_for_key;
use sea_streamer_testkit::servers::{KafkaCluster, free_port};
use tempfile::TempDir;

use crate::support::*;

const USERS: &[&str] =
    &["producer", "consumer", "member", "relay", "topology", "admin", "outsider", "blind", "bound"];

/// Retention is Kafka's own default. The clocks that apply it, and that expire transactions, are fast.
const SETTINGS: &str = "\
log.retention.ms=604800000
log.retention.check.interval.ms=500
log.initial.task.delay.ms=0
log.cleaner.backoff.ms=500
transactional.id.expiration.ms=5000
transaction.remove.expired.transaction.cleanup.interval.ms=500
transaction.abort.timed.out.transaction.cleanup.interval.ms=200
broker.session.timeout.ms=30000
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
create.topic.policy.class.name=Policy
listener.name.users.sasl.enabled.mechanisms=PLAIN
listener.name.users.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required";

pub(super) struct Broker {
    /// For a user who may do anything.
    pub(super) server: String,
    /// A broker that is registered and down.
    pub(super) absent: usize,
    users_port: u16,
    operator: Mutex<Process>,
    cluster: Mutex<KafkaCluster>,
    classes: TempDir,
}

fn java(classes: &Path, class: &str) -> Command {
    let mut java = Command::new("java");
    let path = format!("{}/*:{}", std::env::var("KAFKA_JARS").unwrap(), classes.display());
    java.args(["-cp", &path, "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]);
    java.args(["-Dlog4j2.level=OFF", class]);
    java
}

impl Broker {
    pub(super) fn start() -> Self {
        let classes = TempDir::new().unwrap();
        let jars = format!("{}/*", std::env::var("KAFKA_JARS").unwrap());
        let mut javac = Command::new("javac");
        javac.args(["-J-XX:TieredStopAtLevel=1", "-proc:none", "-cp", &jars, "-d"]);
        javac.arg(classes.path()).args(["Operator.java", "Policy.java"]);
        javac.current_dir(repository().join("tests/java")).output_for("").text();

        let logins = USERS.iter().map(|user| format!(r#"user_{user}="{PASSWORD}""#));
        let settings = format!("{SETTINGS} {};\n", logins.collect::<Vec<_>>().join(" "));
        let users_port = free_port();
        let listeners = [("USERS", "SASL_PLAINTEXT", users_port)];
        let cluster = KafkaCluster::with_plugins(&listeners, &settings, classes.path());
        let (server, absent) = (cluster.url(), cluster.add_absent_broker());
        let operator = java(classes.path(), "Operator").arg(server.replace("kafka://", "")).start();
        let (operator, cluster) = (operator.into(), cluster.into());
        Self { server, absent, users_port, operator, cluster, classes }
    }

    /// It has an option already, so each further one follows an `&`.
    pub(super) fn url(&self, topic: &str) -> String {
        format!("{}/{topic}?connect_timeout=30s", self.server)
    }

    pub(super) fn url_for(&self, user: &str, topic: &str) -> String {
        format!(
            "kafka://{user}:{PASSWORD}@127.0.0.1:{}/{topic}?connect_timeout=30s\
             &security.protocol=sasl_plaintext&sasl.mechanism=PLAIN",
            self.users_port
        )
    }

    /// One of the requests that `Operator.java` lists.
    pub(super) fn operate(&self, request: &str) -> String {
        let mut operator = self.operator.lock().unwrap();
        operator.write(&format!("{request}\n"));
        operator.line()
    }

    pub(super) fn create(&self, topic: &str, partitions: u32, settings: &str) {
        self.operate(&format!("create {topic} {partitions} 0 {settings}"));
    }

    /// The value, followed by "inherited" if it is not the topic's own.
    pub(super) fn setting(&self, topic: &str, name: &str) -> String {
        self.operate(&format!("get {topic} {name}"))
    }

    /// The state and the partitions of each of a group's transactional IDs, with `;` between, or "none".
    pub(super) fn transactions(&self, group: &str) -> String {
        self.operate(&format!("transactions sea-streamer:{group}:"))
    }

    /// Runs the command that a message gives between backticks.
    pub(super) fn follow_advice(&self, message: &str) {
        let (_, command) = message.split_once("`kafka-configs.sh ").expect(message);
        let arguments = command.split('`').next().unwrap().split(' ');
        java(self.classes.path(), "kafka.admin.ConfigCommand")
            .args(arguments)
            .output_for("")
            .text();
    }

    /// Kills the broker, lets `damage` at its data, and starts it again with transactional IDs that last.
    pub(super) fn crash(&self, damage: impl FnOnce(&Path)) {
        let mut cluster = self.cluster.lock().unwrap();
        let broker = &mut cluster.brokers[0];
        broker.kill();
        damage(&broker.directory().join("data"));
        let properties = broker.directory().join("node.properties");
        let mut properties = std::fs::File::options().append(true).open(properties).unwrap();
        // The broker can register again only once its earlier session has ended.
        writeln!(properties, "transactional.id.expiration.ms=604800000").unwrap();
        writeln!(properties, "broker.session.timeout.ms=4000").unwrap();
        broker.restart();
    }

    /// While it is not, every connection is cut at its first reply.
    pub(super) fn set_reachable(&self, is_reachable: bool) {
        let limit = if is_reachable { usize::MAX } else { 0 };
        self.cluster.lock().unwrap().proxies[0].cut_replies_after(limit);
    }

    pub(super) fn produce(&self, topic: &str, lines: &str) {
        sea(&["produce", &self.url(topic)]).output_for(lines).text();
    }

    pub(super) fn consume(&self, topic: &str) -> String {
        sea(&["consume", &self.url(topic), "-e"]).output_for("").text()
    }
}

pub(super) fn table_of(application: &str) -> String {
    format!("__sea-streamer.{application}.{:08x}", shard_for_key(application.as_bytes(), u32::MAX))
}

pub(super) fn claims_of(application: &str) -> String {
    format!("{}.claims", table_of(application))
}

/// An exactly-once relay, which joins no group and so starts quickly.
pub(super) fn relay(from: &str, to: &str, group: &str) -> Command {
    sea(&["relay", &format!("{from}&mode=resumable"), to, "--group", group, "--exactly-once"])
}

/// Runs `word_count` to the end of its input. With several shards there, it repartitions.
pub(super) fn count_words(from: &str, to: &str, group: &str) -> Finished {
    let state = TempDir::new().unwrap();
    let options = format!("group={group}&guarantee=exactly-once&from=earliest&until=end");
    let from = format!("{from}&{options}&state_dir={}", state.path().display());
    example("word_count", &["--input", &from, "--output", to]).output_for("")
}

pub(super) fn repartition_of(application: &str) -> String {
    format!("{application}.counts.repartition")
}
