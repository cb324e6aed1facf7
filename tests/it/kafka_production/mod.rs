//! Kafka as it is run in production: with stock retention, clocks that expire, ACLs and a policy for
//! new topics. A broker is slow to start, so all cases share one, in one test.

mod access;
mod broker;
mod outages;
mod tables;
mod topics;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
};

use broker::Broker;

const CASES_AT_ONCE: usize = 3;

type Case = (&'static str, fn(&Broker));

macro_rules! cases {
    ($($case:path),* $(,)?) => {
        vec![$((stringify!($case), $case as fn(&Broker))),*]
    };
}

/// Returns the names of those that failed.
fn run(broker: &Broker, cases: Vec<Case>) -> Vec<&'static str> {
    let (waiting, failed) = (Mutex::new(cases.into_iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..CASES_AT_ONCE {
            scope.spawn(|| {
                while let Some((name, case)) = next() {
                    if catch_unwind(AssertUnwindSafe(|| case(broker))).is_err() {
                        eprintln!("{name} failed");
                        failed.lock().unwrap().push(name);
                    }
                }
            });
        }
    });
    failed.into_inner().unwrap()
}

#[test]
fn a_broker_with_retention_expiry_acls_and_a_policy() {
    let broker = Broker::start();
    let cases = cases![
        outages::an_idle_relay_outlives_its_transactional_id,
        outages::an_expired_holder_cannot_commit_over_a_later_one,
        outages::a_relay_waits_for_enough_replicas,
        outages::a_producer_warns_when_a_retry_may_write_twice,
        outages::a_transaction_that_the_broker_times_out_is_no_takeover,
        access::each_mode_runs_with_just_the_documented_acls,
        access::a_denied_group_is_named,
        access::a_user_who_may_not_read_settings_is_told_and_can_run,
        access::a_user_who_may_not_mend_a_topic_is_given_the_command,
        tables::a_table_that_would_expire_is_refused_with_a_fix_that_works,
        tables::a_table_that_has_lost_its_beginning_is_reported,
        tables::a_task_does_not_commit_to_a_table_that_was_replaced,
        tables::a_task_does_not_commit_on_a_claim_that_was_deleted,
        tables::the_horizon_follows_the_topics_own_retention_of_deletions,
        topics::internal_topics_do_not_expire,
        topics::internal_topics_of_an_earlier_version_are_mended,
        topics::internal_topics_follow_the_urls_message_limit,
        topics::topics_are_created_within_a_policy,
        topics::a_compacted_topic_gets_only_the_limits_that_were_asked_for,
        topics::a_record_older_than_retention_is_warned_of,
        topics::batches_fit_a_topic_with_a_small_limit,
    ];
    let mut failed = run(&broker, cases);
    // These would disturb any other case.
    for case in cases![
        outages::requests_for_a_coordinator_that_is_away_leave_nothing_behind,
        tables::a_task_does_not_commit_to_a_table_that_was_cut_short,
        topics::creating_many_shards_may_outlast_the_connect_timeout,
    ] {
        failed.extend(run(&broker, vec![case]));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}
