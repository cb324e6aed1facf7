//! Members that are killed, frozen and stopped, as real processes.

use std::{collections::HashMap, fs::File, time::Instant};

use rustix::process::Signal;

use crate::support::*;

on_each_server!(
    a_new_group_that_crashes_before_its_first_ack_gets_the_message_again,
    a_frozen_member_cannot_move_the_position,
    a_member_gets_a_shard_back_only_after_it_has_heard_of_losing_it,
    members_come_go_and_die_without_loss_or_disorder,
);

fn new_stream(server: &str, shards: &str) -> String {
    let url = fresh_url(server);
    sea(&["stream", "create", &url, "--shards", shards]).output_for("").text();
    url
}

fn a_new_group_that_crashes_before_its_first_ack_gets_the_message_again(server: &str) {
    let mut modes = vec!["mode=resumable", "lease=2s"];
    modes.extend((!server.starts_with("kafka")).then_some("lease=2s&balance=messages"));
    for mode in modes {
        let url = new_stream(server, "1");
        sea(&["produce", &url]).output_for("old\n").text();
        let member_url = format!("{url}?group={}&from=latest&{mode}", unique_name("group"));
        let mut member = worker(&["hold", &member_url]).start();
        assert_eq!(member.line(), "subscribed");
        sea(&["produce", &url]).output_for("new\n").text();
        assert_eq!(member.line(), "new");
        member.signal(Signal::KILL);
        assert_eq!(
            sea(&["consume", &member_url, "--until", "end"]).output_for("").text(),
            "new\n",
            "{mode}"
        );
    }
}

fn a_frozen_member_cannot_move_the_position(server: &str) {
    let (url, group) = (new_stream(server, "1"), unique_name("group"));
    sea(&["produce", &url]).output_for(numbered_lines(0..10)).text();
    let member_url = format!("{url}?group={group}&lease=2s");
    // The position must neither go back to the frozen member's, nor forward.
    for (successor_takes, held, left) in [("4", "0", 6), ("0", "4", 6)] {
        let mut frozen = worker(&["hold", &member_url]).start();
        assert_eq!([frozen.line(), frozen.line()], ["subscribed", held]);
        frozen.signal(Signal::STOP);
        if successor_takes == "0" {
            let mut successor = worker(&["hold", &member_url]).start();
            assert_eq!([successor.line(), successor.line()], ["subscribed", held]);
        } else {
            sea(&["consume", &member_url, "--count", successor_takes]).output_for("").text();
        }

        frozen.write("ack\n");
        frozen.signal(Signal::CONT);
        assert_eq!(frozen.line(), "committed");
        drop(frozen.take_stdin());
        assert_eq!((frozen.finish().code, lag(&url, &group)), (Some(0), left));
    }
}

fn a_member_gets_a_shard_back_only_after_it_has_heard_of_losing_it(server: &str) {
    let (url, group) = (new_stream(server, "1"), unique_name("group"));
    sea(&["produce", &url]).output_for(numbered_lines(0..10)).text();
    let member_url = format!("{url}?group={group}&lease=2s");
    let mut frozen = worker(&["commit-unaware", &member_url]).start();
    assert!(frozen.line().starts_with("Assigned"));
    frozen.signal(Signal::STOP);
    sea(&["consume", &member_url, "--count", "4"]).output_for("").text();

    frozen.write("commit\n");
    frozen.signal(Signal::CONT);
    assert_eq!(frozen.line(), "false");
    assert!(frozen.line().starts_with("Lost") && frozen.line().starts_with("Assigned"));
    assert_eq!((frozen.finish().code, lag(&url, &group)), (Some(0), 6));
}

const KEYS: u32 = 50;

/// Members of one group that all append what they process to one file.
struct Crew {
    url: String,
    group: String,
    options: String,
    output: tempfile::NamedTempFile,
    members: Vec<Process>,
    producer: Process,
    sent: u32,
}

impl Crew {
    fn join(&mut self) {
        let url = format!("{}?group={}&{}", self.url, self.group, self.options);
        let output = File::options().append(true).open(&self.output).unwrap();
        self.members.push(sea(&["consume", &url]).start_writing_to(output));
    }

    fn send_some(&mut self) {
        let lines: String = (self.sent..self.sent + 100)
            .map(|n| format!("{{\"key\":{},\"n\":{n}}}\n", n % KEYS))
            .collect();
        self.producer.write(&lines);
        self.sent += 100;
    }

    /// Keeps messages flowing until the shards are divided evenly among just the live members.
    fn settle(&mut self) {
        wait_until(|| {
            self.send_some();
            let described =
                sea(&["group", "describe", &self.url, &self.group, "--json"]).output_for("");
            let Some(group) = (described.code == Some(0)).then(|| described.json()) else {
                return false;
            };
            let owners: Vec<_> = group["positions"]
                .as_array()
                .unwrap()
                .iter()
                .map(|position| &position["owner"])
                .collect();
            let share = |member: &Process| {
                let prefix = format!("sea-{}-", member.id());
                owners
                    .iter()
                    .filter(|owner| owner.as_str().is_some_and(|name| name.starts_with(&prefix)))
                    .count()
            };
            let shares: Vec<_> = self.members.iter().map(share).collect();
            shares.iter().sum::<usize>() == 8
                && shares.iter().all(|&share| share >= 8 / shares.len())
        });
    }

    fn processed(&self) -> Vec<u32> {
        let text = std::fs::read_to_string(&self.output).unwrap();
        let whole = text.split_inclusive('\n').filter_map(|line| line.strip_suffix("}\n"));
        whole.map(|line| line.rsplit(':').next().unwrap().parse().unwrap()).collect()
    }

    /// Waits for every message, checks that none came before an earlier one of its key, and counts
    /// the repeats.
    fn repeats(&self) -> usize {
        wait_until(|| {
            self.processed().into_iter().collect::<std::collections::HashSet<_>>().len()
                == self.sent as usize
        });
        let (processed, mut due) = (self.processed(), HashMap::new());
        for &number in &processed {
            let due = due.entry(number % KEYS).or_insert(number % KEYS);
            assert!(number <= *due, "{number} came before {due}");
            *due = (*due).max(number + KEYS);
        }
        processed.len() - self.sent as usize
    }
}

fn members_come_go_and_die_without_loss_or_disorder(server: &str) {
    churn(server, "lease=3s");
}

#[test]
fn members_on_kafkas_consumer_protocol_come_go_and_die_without_loss_or_disorder() {
    churn(&kafka_url(), "group.protocol=consumer");
}

fn churn(server: &str, options: &str) {
    let url = new_stream(server, "8");
    let mut crew = Crew {
        producer: sea(&["produce", &url, "--key-field", "key"]).start(),
        url,
        group: unique_name("group"),
        options: options.to_owned(),
        output: tempfile::NamedTempFile::new().unwrap(),
        members: Vec::new(),
        sent: 0,
    };
    let mut random = fastrand::Rng::with_seed(8);
    (0..3).for_each(|_| crew.join());
    crew.settle();
    for _ in 0..2 {
        let leaving = crew.members.remove(random.usize(0..3));
        crew.send_some();
        leaving.signal(Signal::TERM);
        assert_eq!(leaving.finish().code, Some(0));
        crew.join();
        crew.settle();
    }
    assert_eq!(crew.repeats(), 0, "a clean leave caused repeats");

    for _ in 0..2 {
        crew.send_some();
        let killed = Instant::now();
        crew.members.remove(random.usize(0..3)).signal(Signal::KILL);
        crew.settle();
        println!("{options}: the shards had new owners {:?} after the kill", killed.elapsed());
        crew.join();
        crew.settle();
    }
    println!("{options}: {} repeats in {} messages", crew.repeats(), crew.sent);
}

#[test]
fn a_member_that_is_told_to_stop_as_it_joins_leaves_its_group() {
    let server = redis_url();
    let members: [fn(&str) -> std::process::Command; 3] = [
        |url| sea(&["consume", url]),
        |url| sea(&["relay", url, "stdio:///out"]),
        |url| example("processor", &["--input", url, "--output", "stdio:///out"]),
    ];
    for member in members {
        let (url, group) = (new_stream(&server, "1"), unique_name("group"));
        let stream = url.rsplit('/').next().unwrap();
        // While a stranger holds the shard, the new group's start is not stored and subscribing waits.
        let lease = format!("sea-streamer:lease:{{{stream}}}:{group}:{}", group.len());
        redis_cli(&server, &["SET", &lease, "stranger", "PX", "600000"]);
        let joining = member(&format!("{url}?group={group}&lease=1h")).start();
        let count = || redis_cli(&server, &["HLEN", &format!("sea-streamer:members:{{{group}}}")]);
        wait_until(|| count() == "1\n");
        joining.signal(Signal::TERM);
        redis_cli(&server, &["DEL", &lease]);
        assert_eq!((joining.finish().code, count().as_str()), (Some(0), "0\n"));
    }
}
