//! What can become of the topic that holds an application's tables.

use sea_streamer::*;
use sea_streamer_testkit::eventually;

use super::broker::{Broker, claims_of, relay, table_of};
use crate::support::*;

async fn change(task: &mut Task, key: &str, value: Option<&str>) -> Result<u64> {
    let mut transaction = task.begin();
    match value {
        Some(value) => transaction.put(key.to_owned(), value.to_owned())?,
        None => transaction.delete(key.to_owned())?,
    }
    Ok(transaction.commit().await?.unwrap())
}

/// Opens the task and changes a row, again if a busy machine let the transactional ID expire between.
async fn open_and_change(
    kafka: &Fixture,
    application: &str,
    key: &str,
    value: Option<&str>,
) -> (Task, u64) {
    loop {
        let mut task = kafka.open_task(application, "task", TaskOptions::new()).await.unwrap();
        match change(&mut task, key, value).await {
            Err(error) if error.is_retryable() => {}
            changed => return (task, changed.unwrap()),
        }
    }
}

#[track_caller]
fn assert_must_reopen(result: Result<u64>, words: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutcomeUnknown && error.to_string().contains(words),
        "{error:?}"
    );
}

pub(super) fn a_table_that_would_expire_is_refused_with_a_fix_that_works(broker: &Broker) {
    broker.create(&table_of("expiring"), 8, "cleanup.policy=delete");
    broker.produce("expiring-in", "a\n");
    let run = || {
        let mut relay = relay(&broker.url("expiring-in"), &broker.url("expiring-out"), "expiring");
        relay.arg("-e").output_for("")
    };
    broker.follow_advice(&run().failed_with("cleanup.policy=delete").stderr);
    run().text();
    assert_eq!(broker.consume("expiring-out"), "a\n");
}

pub(super) fn a_table_that_has_lost_its_beginning_is_reported(broker: &Broker) {
    let table = table_of("beheaded");
    with(&broker.url("unwritten"), async |kafka| {
        open_and_change(kafka, "beheaded", "old", Some("")).await;
        broker.operate(&format!("set {table} cleanup.policy=delete"));
        eventually(async || kafka.trim_stream(&table, Position::Latest).await.is_ok()).await;
        broker.operate(&format!("set {table} cleanup.policy=compact"));
    });
    with(&broker.url("unwritten"), async |kafka| {
        open_and_change(kafka, "beheaded", "new", Some("")).await;
        assert!(kafka.log().contains("has lost its oldest rows"), "{}", kafka.log());
    });
}

pub(super) fn a_task_does_not_commit_to_a_table_that_was_replaced(broker: &Broker) {
    for (application, is_made_again) in [("replaced", true), ("deleted", false)] {
        let table = table_of(application);
        with(&format!("{}&transaction.timeout.ms=8000", broker.url("unwritten")), async |kafka| {
            let (mut task, _) = open_and_change(kafka, application, "row", Some("1")).await;
            sea(&["stream", "delete", &broker.url(&table), "--yes"]).output_for("").text();
            if is_made_again {
                broker.create(&table, 8, "cleanup.policy=compact");
            }
            assert_must_reopen(change(&mut task, "row", Some("2")).await, "the task's table");
            let (mut task, _) = open_and_change(kafka, application, "other", Some("3")).await;
            assert_eq!(task.table().await.unwrap().into_values().collect::<Vec<_>>(), ["3"]);
        });
    }
}

pub(super) fn a_task_does_not_commit_on_a_claim_that_was_deleted(broker: &Broker) {
    with(&broker.url("unwritten"), async |kafka| {
        let (mut earlier, _) = open_and_change(kafka, "unclaimed", "row", Some("1")).await;
        let claims = broker.url(&claims_of("unclaimed"));
        sea(&["stream", "delete", &claims, "--yes"]).output_for("").text();
        let elsewhere = || {
            with(&broker.url("unwritten"), async |other| {
                open_and_change(other, "unclaimed", "row", Some("2")).await;
            });
        };
        std::thread::scope(|scope| _ = scope.spawn(elsewhere));
        assert_must_reopen(change(&mut earlier, "row", Some("3")).await, "the task's claim");
        let (mut task, _) = open_and_change(kafka, "unclaimed", "other", None).await;
        assert_eq!(task.table().await.unwrap().into_values().collect::<Vec<_>>(), ["2"]);
    });
}

/// A broker that crashes loses what it had not flushed, and an unclean election does the same.
pub(super) fn a_task_does_not_commit_to_a_table_that_was_cut_short(broker: &Broker) {
    let partition = format!("{}-{}", table_of("cut"), shard_for_key(b"task", 8));
    with(&broker.url("unwritten"), async |kafka| {
        let (mut task, _) = open_and_change(kafka, "cut", "row", Some("1")).await;
        // Reading waits for the transaction's marker, which the broker would otherwise write again.
        task.table().await.unwrap();
        broker.crash(|data| {
            for file in std::fs::read_dir(data.join(&partition)).unwrap() {
                let path = file.unwrap().path();
                if path.extension().is_some_and(|extension| extension == "log") {
                    std::fs::write(path, "").unwrap();
                }
            }
        });
        eventually(async || kafka.describe_stream(&table_of("cut")).await.is_ok()).await;
        assert_must_reopen(change(&mut task, "row", Some("2")).await, "cut short");
        let (mut task, _) = open_and_change(kafka, "cut", "other", Some("3")).await;
        assert_eq!(task.table().await.unwrap().into_values().collect::<Vec<_>>(), ["3"]);
    });
}

pub(super) fn the_horizon_follows_the_topics_own_retention_of_deletions(broker: &Broker) {
    let eager = "delete.retention.ms=100 segment.ms=100 min.cleanable.dirty.ratio=0.001";
    broker.create(&table_of("forgetful"), 8, &format!("cleanup.policy=compact {eager}"));
    with(&broker.url("unwritten"), async |kafka| {
        // This row stays, with a recent timestamp, at a place before the deletion.
        open_and_change(kafka, "forgetful", "kept", Some("")).await;
        let (_, copied) = open_and_change(kafka, "forgetful", "deleted", Some("")).await;
        open_and_change(kafka, "forgetful", "deleted", None).await;
        eventually(async || {
            // Only a write closes the segment, and has the cleaner come again.
            let (mut task, _) = open_and_change(kafka, "forgetful", "busy", Some("")).await;
            let rows = task.rows_after(copied).await.unwrap();
            let is_forgotten = rows.iter().all(|row| row.key != "deleted");
            assert!(!is_forgotten || task.horizon().await.unwrap() > copied);
            is_forgotten
        })
        .await;
    });
}
