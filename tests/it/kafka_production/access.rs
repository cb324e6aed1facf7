//! Users whose ACLs allow only so much.

use super::broker::{Broker, claims_of, count_words, relay, repartition_of, table_of};
use crate::support::*;

const STATEFUL: &[&str] = &[
    "Produce",
    "Consume",
    "Use a group",
    "Keep checkpoints or state",
    "Repartition, or join streams",
];

/// Gives `user` the manual's ACLs for `purposes`, but for the operation `withheld`. The user's name
/// is that of its group too, and begins those of its input and output.
fn allow(broker: &Broker, user: &str, purposes: &[&str], withheld: Option<&str>) {
    let page = std::fs::read_to_string(repository().join("docs/security.md")).unwrap();
    for purpose in purposes {
        let start = format!("| {purpose} |");
        let rows: Vec<_> = page.lines().filter_map(|row| row.strip_prefix(&start)).collect();
        assert!(!rows.is_empty(), "the manual has no ACLs to {purpose}");
        for row in rows {
            let row = row.replace(['|', '`', ','], " ").replace("GROUP", user);
            let row = row.replace("INPUT", &format!("{user}-in"));
            let row = row.replace("OUTPUT", &format!("{user}-out"));
            let words: Vec<_> = row.split(' ').filter(|&word| Some(word) != withheld).collect();
            broker.operate(&format!("allow {user} {}", words.join(" ")));
        }
    }
}

fn urls(broker: &Broker, user: &str) -> [String; 2] {
    ["in", "out"].map(|end| broker.url_for(user, &format!("{user}-{end}")))
}

/// Makes the user's input, with two shards and one line, and its output.
fn prepare(broker: &Broker, user: &str) -> [String; 2] {
    broker.create(&format!("{user}-in"), 2, "");
    broker.create(&format!("{user}-out"), 1, "");
    broker.produce(&format!("{user}-in"), "tea\n");
    urls(broker, user)
}

/// It succeeded, and no request of it was denied. Returns its output.
#[track_caller]
fn undenied(finished: Finished) -> String {
    assert!(!finished.stderr.contains("ACL"), "{}", finished.stderr);
    finished.text()
}

pub(super) fn each_mode_runs_with_just_the_documented_acls(broker: &Broker) {
    let run = |arguments: &[&str]| undenied(sea(arguments).output_for("tea\n"));
    allow(broker, "producer", &["Produce", "Create a missing output"], None);
    run(&["produce", &urls(broker, "producer")[1]]);
    assert_eq!(broker.consume("producer-out"), "tea\n");

    allow(broker, "consumer", &["Consume"], None);
    assert_eq!(run(&["consume", &prepare(broker, "consumer")[0], "-e"]), "tea\n");

    allow(broker, "member", &["Consume", "Use a group"], None);
    assert_eq!(run(&["consume", &prepare(broker, "member")[0], "-e", "-g", "member"]), "tea\n");

    allow(broker, "relay", &STATEFUL[..4], None);
    let [from, to] = prepare(broker, "relay");
    run(&["relay", &from, &to, "-e", "-g", "relay", "--exactly-once"]);
    assert_eq!(broker.consume("relay-out"), "tea\n");

    allow(broker, "topology", STATEFUL, None);
    let [from, to] = prepare(broker, "topology");
    undenied(count_words(&from, &to, "topology"));
    assert_eq!(broker.consume("topology-out"), "tea 1\n");

    allow(broker, "admin", &["Administer"], None);
    let [stream, _] = urls(broker, "admin");
    run(&["stream", "create", &stream]);
    assert_eq!(run(&["stream", "list", &stream]), "admin-in\n");
    run(&["stream", "trim", &stream, "--before", "latest", "--yes"]);
    run(&["group", "reset", &stream, "admin", "--to", "earliest"]);
    run(&["group", "describe", &stream, "admin"]);
    run(&["group", "delete", &stream, "admin", "--yes"]);
    run(&["stream", "delete", &stream, "--yes"]);
}

pub(super) fn a_denied_group_is_named(broker: &Broker) {
    allow(broker, "outsider", &["Produce", "Consume"], None);
    let [from, to] = prepare(broker, "outsider");
    for mode in ["resumable", "balanced"] {
        let from = format!("{from}&mode={mode}");
        let refused = sea(&["consume", &from, "-e", "-g", "theirs"]).output_for("");
        refused.failed_with("Group authorization failed").failed_with("ACL");
    }
    allow(broker, "outsider", &["Use a group"], None);
    let refused = relay(&from, &to, "outsider").arg("-e").output_for("");
    refused.failed_with("ACL").failed_with("__sea-streamer.outsider.");
}

pub(super) fn a_user_who_may_not_read_settings_is_told_and_can_run(broker: &Broker) {
    allow(broker, "blind", STATEFUL, Some("DescribeConfigs"));
    let [from, to] = prepare(broker, "blind");
    let described = sea(&["stream", "describe", &from]).output_for("");
    assert!(described.stderr.contains("DescribeConfigs"), "{}", described.stderr);
    described.text();

    let counted = count_words(&from, &to, "blind");
    // Once for the table and once for the repartitioning, however many tasks there are.
    assert_eq!(counted.stderr.matches("DescribeConfigs").count(), 2, "{}", counted.stderr);
    counted.text();
    assert_eq!(broker.setting(&repartition_of("blind"), "retention.ms"), "-1");

    broker.operate("set blind-out max.message.bytes=262144");
    let lines: String = (0..5000).map(|number| format!("{number:01000}\n")).collect();
    sea(&["produce", &to]).output_for(&lines).text();
    assert!(broker.consume("blind-out") == format!("tea 1\n{lines}"));
}

pub(super) fn a_user_who_may_not_mend_a_topic_is_given_the_command(broker: &Broker) {
    allow(broker, "bound", STATEFUL, Some("Create"));
    let ([from, to], repartition) = (prepare(broker, "bound"), repartition_of("bound"));
    broker.create(&table_of("bound"), 8, "cleanup.policy=compact");
    broker.create(&repartition, 2, "cleanup.policy=compact");
    count_words(&from, &to, "bound").failed_with("--add-config cleanup.policy=delete");

    broker.operate(&format!("set {repartition} cleanup.policy=delete"));
    let counted = count_words(&from, &to, "bound");
    let advice = format!("--topic {repartition} --add-config retention.ms=-1`");
    assert!(counted.stderr.contains(&advice), "{}", counted.stderr);
    let advice = format!("create the topic {:?}", claims_of("bound"));
    assert_eq!(counted.stderr.matches(&advice).count(), 1, "{}", counted.stderr);
    counted.text();
    assert_eq!(broker.consume("bound-out"), "tea 1\n");

    // Without a topic for claims, each task has had an ID of its own, which the next run takes over.
    broker.create(&claims_of("bound"), 1, "cleanup.policy=compact");
    broker.produce("bound-in", "tea\n");
    let counted = count_words(&from, &to, "bound");
    assert!(!counted.stderr.contains(&advice), "{}", counted.stderr);
    counted.text();
    assert_eq!(broker.consume("bound-out"), "tea 1\ntea 2\n");
}
