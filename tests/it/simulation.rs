//! A fixed set of the simulation's seeds, and the simulated server's own conformance.

use std::process::Command;

use sea_streamer::Streamer;
use sea_streamer_testkit::{conformance_tests, sim::Server};

fn simulate(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_simulate")).args(arguments).output().unwrap();
    let [printed, log] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{log}{printed}");
    printed.into_owned()
}

#[test]
fn a_fixed_set_of_seeds_breaks_no_guarantee() {
    let table = simulate(&["--seeds", "18"]);
    let totals =
        table.lines().last().unwrap().split('|').filter_map(|cell| cell.trim().parse().ok());
    let [seeds, met @ .., failed]: [u64; 9] = totals.collect::<Vec<_>>().try_into().unwrap();
    // A run in which nothing was destroyed, reported or refused would prove little.
    assert!(seeds == 18 && failed == 0 && !met.contains(&0), "{table}");
}

#[test]
fn a_seed_replays_exactly() {
    let histories = ["3", "5"].map(|seed| [(); 2].map(|()| simulate(&["--replay", seed])));
    for [first, again] in &histories {
        let difference = first.lines().zip(again.lines()).find(|(one, other)| one != other);
        assert!(first == again, "{difference:?}");
    }
    assert_ne!(histories[0][0].lines().count(), histories[1][0].lines().count());
}

async fn connect() -> impl Streamer {
    Server::new(false).connect("sim://conformance".parse().unwrap()).unwrap()
}

mod conformance {
    super::conformance_tests!(
        super::connect(),
        [Replay, Positions, Shards, WorkQueue, Admin, Transactions]
    );
}
