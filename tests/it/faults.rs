//! Short runs of the fault harness.

use std::process::Command;

fn is_clean(system: &str, faults: &str) {
    let mut harness = Command::new(env!("CARGO_BIN_EXE_faults"));
    let output =
        harness.args([system, "--faults", faults, "--messages", "10000"]).output().unwrap();
    let [table, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && table.ends_with("| 0 | 0 | 0 | 0 | 0 | 0 |\n"),
        "{table}{log}"
    );
}

#[test]
fn redis() {
    is_clean("redis", "6");
}

#[test]
fn redis_cluster() {
    is_clean("cluster", "5");
}

#[test]
fn redis_sentinel() {
    is_clean("sentinel", "5");
}

#[test]
fn three_kafka_brokers() {
    is_clean("kafka", "3");
}

#[test]
fn recreated_streams_and_restored_backups() {
    let mut harness = Command::new(env!("CARGO_BIN_EXE_faults"));
    let output = harness.args(["disasters", "--rounds", "3"]).output().unwrap();
    let [table, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && table.matches("| 0 | 0 |").count() == 4, "{table}{log}");
}
