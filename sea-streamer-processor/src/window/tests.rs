use proptest::prelude::*;
use sea_streamer_types::{Record, ShardId, Timestamp};

use super::*;

proptest! {
    #[test]
    fn keys_take_turns_and_each_lane_comes_out_in_order(
        inputs in prop::collection::vec((0u32..3, 0u8..4), 1..60),
        choices in prop::collection::vec(any::<prop::sample::Index>(), 60),
        batch in prop::option::of(1usize..5),
        cut_after in 0usize..80,
    ) {
        let batching = batch.map(|max| (max, Duration::ZERO));
        let mut window = Window::new(&Settings { concurrency: Some(8), batching, ..Settings::default() }, false);
        let mut expected = [Vec::new(), Vec::new(), Vec::new()];
        for (sequence, &(lane, key)) in inputs.iter().enumerate() {
            let record = Record::new("").with_key(&[lane as u8, key]);
            let message = Message::new(ShardId::new("s", lane), (sequence as u64).into(), Timestamp::from_millis(0), record);
            expected[lane as usize].push(sequence);
            window.push(lane.into(), vec![message], |_| false);
        }

        let mut running: Vec<(JobId, Vec<Message>)> = Vec::new();
        let (mut last_of_key, mut written) = (HashMap::new(), [Vec::new(), Vec::new(), Vec::new()]);
        for (step, choice) in choices.iter().enumerate() {
            if step == cut_after {
                window.cut(0);
            }
            while let Ok((job, messages, _)) = window.start(false) {
                for message in &messages {
                    prop_assert!(running.iter().flat_map(|(_, held)| held).all(|held| held.key() != message.key()));
                    let earlier = last_of_key.insert(message.key().unwrap().to_vec(), message.sequence());
                    prop_assert!(earlier < Some(message.sequence()));
                }
                running.push((job, messages));
            }
            if !running.is_empty() {
                let (job, messages) = running.swap_remove(choice.index(running.len()));
                let records = messages.iter().map(|message| (message.sequence().parts().0 as usize, message.into())).collect();
                window.finish(job, Done { messages, records, ..Done::default() });
                if let Some(write) = window.take_done(job.lane) {
                    written[job.lane as usize].extend(write.records.iter().map(|(sequence, _)| *sequence));
                    prop_assert_eq!(write.messages.last().map(|last| last.sequence().parts().0 as usize), written[job.lane as usize].last().copied());
                    window.written(write.load);
                }
            }
        }
        prop_assert!(expected[0].starts_with(&written[0]) && (cut_after < 60 || expected[0] == written[0]));
        prop_assert_eq!(&written[1..], &expected[1..]);
        prop_assert_eq!(window.load, Load::default());
    }

    #[test]
    fn streaks_keep_the_order_of_arrival_wherever_they_end(
        runs in prop::collection::vec((0u64..3, 1usize..6), 1..12),
        steps in prop::collection::vec((0usize..7, any::<bool>()), 60),
        cut_after in 0usize..80,
    ) {
        let (mut window, mut expected) = (Window::new(&Settings::default(), false), Vec::new());
        for (lane, length) in runs {
            let message = |number| {
                let record = Record::new(vec![0; number]);
                Message::new(ShardId::new("s", lane as u32), (number as u64).into(), Timestamp::from_millis(0), record)
            };
            let run: Vec<_> = (expected.len()..).take(length).map(message).collect();
            expected.extend(run.clone());
            window.push(lane, run, |_| false);
        }

        let (mut handled, mut written) = (Vec::new(), Vec::new());
        let mut handle = |messages: Vec<Message>| {
            handled.extend(messages.clone());
            // None, one or two records, which the ends have to follow.
            let records = vec![(0, Record::from(&messages[0])); messages[0].size() % 3];
            Done { messages, records, ..Done::default() }
        };
        for (step, &(calls, writes)) in steps.iter().enumerate() {
            if let Ok((job, mut messages, Some(mut streak))) = window.start(false) {
                for _ in 0..calls {
                    if streak.may_go_on() {
                        messages = streak.go_on(&mut handle(messages));
                    }
                }
                window.take_back(job, streak);
                if step == cut_after {
                    window.cut(0);
                }
                window.finish(job, handle(messages));
            }
            for lane in (0..3).filter(|_| writes || step == steps.len() - 1) {
                let Some(write) = window.take_done(lane) else { continue };
                let mut records = 0;
                for (place, message) in write.messages.iter().enumerate() {
                    records += message.size() % 3;
                    prop_assert_eq!(write.ends[place], (place + 1, records));
                }
                prop_assert_eq!(write.records.len(), records);
                window.written(write.load);
                written.extend(write.messages);
            }
        }
        let of_lane = |messages: &[Message], lane| Vec::from_iter(messages.iter().filter(|it| it.shard() == lane).cloned());
        prop_assert!(handled.is_sorted_by_key(Message::sequence));
        prop_assert!(of_lane(&expected, 0).starts_with(&of_lane(&handled, 0)) && (cut_after < 60 || handled == expected));
        for lane in 0..3 {
            prop_assert_eq!(of_lane(&written, lane), of_lane(if lane == 0 { &handled } else { &expected }, lane));
            prop_assert!(window.is_drained(lane.into()));
        }
        prop_assert_eq!(window.load, Load::default());
    }
}
