//! How many requests to stop a burst of signals is.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{ChildStdout, Command},
};

use rustix::process::Signal;

use crate::support::*;

/// Starts a program that has more to write than its stdout holds, so that no stop is over at once.
fn blocked(mut command: Command) -> (Process, BufReader<ChildStdout>) {
    let mut process = command.start();
    let (mut stdin, mut stdout) = (process.take_stdin(), BufReader::new(process.take_stdout()));
    let padding = "x".repeat(100);
    let input: String = (0..5000).map(|number| format!("{padding}{number}\n")).collect();
    stdin.write_all(input.as_bytes()).unwrap();
    stdout.read_line(&mut String::new()).unwrap();
    (process, stdout)
}

/// coreutils `timeout` signals its child, and then the child's whole process group.
fn stops_cleanly_at_two_signals_at_once(command: Command) {
    let (process, mut stdout) = blocked(command);
    // The system would merge two of one kind. Stopped, it gets both together however busy the machine is.
    for signal in [Signal::STOP, Signal::TERM, Signal::INT, Signal::CONT] {
        process.signal(signal);
    }
    // A reader that is slow, so that the program has seen both before it can finish.
    std::thread::sleep(std::time::Duration::from_millis(300));
    stdout.read_to_end(&mut Vec::new()).unwrap();
    let finished = process.finish();
    assert_eq!((finished.code, finished.stderr.as_str()), (Some(0), ""));
}

const PIPE: [&str; 4] = ["--input", "stdio:///in", "--output", "stdio:///out"];

#[test]
fn two_signals_at_once_stop_the_command_cleanly() {
    stops_cleanly_at_two_signals_at_once(sea(&["relay", "stdio:///in", "stdio:///out"]));
}

#[test]
fn two_signals_at_once_stop_a_processor_cleanly() {
    stops_cleanly_at_two_signals_at_once(example("processor", &PIPE));
}

#[test]
fn two_signals_at_once_stop_a_topology_cleanly() {
    stops_cleanly_at_two_signals_at_once(example("word_count", &PIPE));
}

#[test]
fn a_later_signal_cuts_the_flush_short_however_fast_they_come() {
    let (mut process, _unread) = blocked(sea(&["relay", "stdio:///in", "stdio:///out"]));
    wait_until(|| {
        process.signal(Signal::INT);
        process.has_ended()
    });
    let finished = process.finish();
    assert_eq!(finished.code, Some(130), "{}", finished.stderr);
}
