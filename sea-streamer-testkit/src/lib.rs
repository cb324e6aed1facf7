//! For testing a program, [`Faults`] makes chosen calls to any backend fail or wait. For testing a
//! backend, [`conformance_tests`] is the suite that every one passes.

mod faults;
mod fixture;
mod logs;
#[doc(hidden)]
pub mod promises;
#[doc(hidden)]
pub mod servers;
#[doc(hidden)]
pub mod sim;

pub use faults::{Call, Fault, Faults};
#[doc(hidden)]
pub use fixture::{Fixture, PATIENCE, eventually, run, soon, unique_name};
#[doc(hidden)]
pub use sea_streamer_types::Capability;

/// Defines one `#[test]` for each promise that a backend with these capabilities makes.
///
/// `$connect` is a future that gives a [`Streamer`](sea_streamer_types::Streamer) whose consumers
/// see what its producers send. It is evaluated once in each test, and the server may be shared.
/// One test checks the list against the backend, and that what is not listed is refused.
///
/// `Acknowledgements` and `Sessions` each stand alone. Otherwise, grow the list in three steps:
/// `Replay`; then `Shards`, `Positions` and `Admin` together, because their
/// tests use each other; then any of the rest.
///
/// ```text
/// mod conformance {
///     sea_streamer_testkit::conformance_tests!(super::connect(), [Replay, Positions, Shards, Admin]);
/// }
/// ```
#[macro_export]
macro_rules! conformance_tests {
    ($connect:expr, [$($capability:ident),* $(,)?]) => {
        #[test]
        fn has_the_listed_capabilities_and_refuses_the_others() {
            $crate::run($connect, async |fixture| {
                let listed = [$($crate::Capability::$capability),*];
                $crate::promises::capabilities::are(fixture, &listed).await;
            });
        }

        $crate::promises_of!(Always, $connect);
        $($crate::promises_of!($capability, $connect);)*
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! promises_in {
    ($module:ident, $connect:expr, $($promise:ident)*) => {$(
        #[test]
        fn $promise() {
            $crate::run($connect, $crate::promises::$module::$promise);
        }
    )*};
}

#[doc(hidden)]
#[macro_export]
macro_rules! promises_of {
    (Always, $connect:expr) => {
        $crate::promises_in!(messages, $connect,
            key_headers_timestamp_and_payload_survive
            order_holds_and_receipts_identify_messages
            nothing_sent_after_subscribing_is_missed
            one_consumer_reads_several_streams_and_no_others
            every_real_time_consumer_gets_every_message
            receiving_is_cancel_safe
            a_batch_is_never_empty_or_over_its_limit
            a_stopped_consumer_ends
            a_paused_consumer_holds_its_messages
            the_sink_and_the_stream_carry_everything
            a_full_buffer_refuses_try_send_and_delays_send
            a_record_needs_a_legal_stream
            closing_waits_for_what_a_departed_clone_sent
            dropping_a_producer_with_unsent_messages_warns
            contradictory_options_name_the_fix
            members_of_a_group_share_the_messages
        );
    };
    (Replay, $connect:expr) => {
        $crate::promises_in!(replay, $connect,
            a_consumer_starts_at_the_latest_by_default
            from_takes_a_sequence_or_a_time
            until_end_stops_at_the_end_as_of_subscribing
            until_a_time_stops_there_in_the_past_or_future
            a_missing_stream_is_awaited_unless_there_is_an_end
            seeks_before_inside_and_after_give_everything_the_tail_and_nothing
            nothing_read_ahead_is_delivered_after_a_seek
        );
        $crate::promises_in!(losses, $connect, a_read_is_bounded_in_bytes);
    };
    (Shards, $connect:expr) => {
        $crate::promises_in!(shards, $connect,
            a_key_picks_its_shard_and_keeps_its_order
            records_without_a_key_are_spread
            an_unawaited_failure_fails_every_flush_until_cleared
            a_consumer_reads_only_the_shards_it_is_assigned
            one_shard_can_be_paused_or_moved
            a_wrong_shard_count_is_refused
        );
    };
    (Positions, $connect:expr) => {
        $crate::promises_in!(positions, $connect,
            a_restart_delivers_the_first_unacknowledged_message
            a_new_group_stores_its_start_before_subscribing_returns
            acknowledgements_are_committed_in_the_background
            auto_ack_acknowledges_when_more_is_asked_for
            too_many_unacknowledged_messages_stall_the_consumer
            closing_without_any_acknowledgement_warns
            a_reset_under_a_resumable_consumer_is_warned_of
            a_live_member_does_not_bring_a_deleted_stream_back
            a_seek_moves_the_stored_position_and_voids_earlier_acks
        );
        $crate::promises_in!(balancing, $connect,
            shards_move_without_repeats_as_members_come_and_go
            a_handover_waits_for_acknowledgements
            an_ack_for_a_shard_that_has_moved_commits_nothing
            a_slow_member_keeps_its_shards
            a_member_without_a_shard_warns
            a_seek_before_any_assignment_takes_effect
            a_group_finishes_together
            a_group_picks_up_a_stream_that_appears_later
        );
        $crate::promises_in!(losses, $connect,
            only_the_owner_of_a_shard_can_commit_in_it
            a_stream_replaced_under_a_reader_is_reported_and_read_whole
            a_checkpoint_from_a_replaced_stream_is_reported
            a_position_past_the_end_is_reported_and_skips_nothing_later
            a_mirror_remembers_that_it_has_had_a_checkpoint
        );
    };
    (WorkQueue, $connect:expr) => {
        $crate::promises_in!(work_queue, $connect,
            workers_share_one_shard_and_each_message_is_done_once
            what_a_leaving_worker_holds_goes_to_another
            a_slow_worker_keeps_its_message
            a_work_queue_finishes_at_its_end
            the_two_kinds_of_balancing_do_not_mix_but_follow_each_other
            a_work_queue_reports_trimmed_messages
            a_work_queue_takes_nothing_that_arrives_after_its_time
            a_work_queue_reports_a_deleted_stream
        );
    };
    (Admin, $connect:expr) => {
        $crate::promises_in!(admin, $connect,
            a_stream_is_created_listed_described_and_deleted
            trimming_unread_messages_is_reported_once
            trimming_read_messages_is_not_reported
            a_group_is_listed_described_reset_and_deleted
        );
    };
    (Transactions, $connect:expr) => {
        $crate::promises_in!(transactions, $connect,
            a_commit_writes_several_streams_and_the_table
            an_aborted_or_failed_transaction_writes_nothing
            opening_a_task_fences_its_earlier_holder_and_no_other_task
            tasks_that_commit_together_are_fenced_and_refused_alone
            a_table_is_read_in_pages_from_a_version
            a_deletion_is_reported_unless_it_is_behind_the_horizon
            a_recreated_stream_has_another_identity
            a_mirror_group_refuses_a_reset_and_resumes_at_a_checkpoint
        );
    };
    (Acknowledgements, $connect:expr) => {
        $crate::promises_in!(acknowledgements, $connect,
            just_the_unacknowledged_messages_come_again
            auto_ack_leaves_the_last_message_to_come_again
            receiving_waits_for_acknowledgements_even_without_a_group
        );
    };
    (Sessions, $connect:expr) => {
        $crate::promises_in!(sessions, $connect,
            a_group_resumes_at_its_oldest_unacknowledged_message
            a_group_has_a_place_of_its_own_in_each_stream
            a_later_consumer_of_a_group_fences_the_earlier
            without_a_group_nothing_waits_for_acknowledgements
        );
        $crate::promises_in!(acknowledgements, $connect, auto_ack_leaves_the_last_message_to_come_again);
    };
    (RetentionByCount, $connect:expr) => {
        $crate::promises_in!(admin, $connect, retention_keeps_the_newest_messages);
    };
    (Compaction, $connect:expr) => {
        $crate::promises_in!(admin, $connect, compaction_is_recorded_with_the_stream);
    };
    (Replication, $connect:expr) => {
        $crate::promises_in!(admin, $connect, replication_is_recorded_or_refused);
    };
}
