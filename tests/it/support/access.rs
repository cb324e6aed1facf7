//! Trying credentials through the command, at its most talkative.

use std::process::Command;

use tempfile::NamedTempFile;

use super::{Run, repository, sea, unique_name};

pub(crate) const PASSWORD: &str = "s3cret-right";
pub(crate) const WRONG_PASSWORD: &str = "s3cret-wrong";

/// As an editor on Windows saves it.
pub(crate) fn secret_file(secret: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{secret}\r\n")).unwrap();
    file
}

/// The arguments that give `redis-server` the manual's user, with these keys.
pub(crate) fn documented_redis_user(keys: &str) -> Vec<String> {
    let page = std::fs::read_to_string(repository().join("docs/security.md")).unwrap();
    let rule = page.split_once("ACL SETUSER ").unwrap().1.split_once("```").unwrap().0;
    let rule = format!("--user {rule}")
        .replace("PASSWORD", PASSWORD)
        .replace("~orders* ~sea-streamer:*", keys);
    rule.split_whitespace().map(str::to_owned).collect()
}

fn command(verb: &str, url: &str, stream: &str, environment: &[(&str, &str)]) -> Command {
    let mut command = sea(&["-v", verb, &url.replacen('?', &format!("/{stream}?"), 1)]);
    command.env("RIGHT", PASSWORD).env("WRONG", WRONG_PASSWORD).envs(environment.iter().copied());
    command
}

/// Passwords and tokens start alike, and a PEM key says what it is.
#[track_caller]
fn assert_discreet(log: &str) {
    assert!(!["s3cret", "eyJ", "PRIVATE KEY"].iter().any(|sign| log.contains(sign)), "{log}");
}

/// A message passes through the server, whose URL has at least one option, and through a group.
#[track_caller]
pub(crate) fn is_admitted(url: &str, environment: &[(&str, &str)]) {
    let stream = unique_name("orders");
    let produced = command("produce", url, &stream, environment).output_for("hi\n");
    let mut consume = command("consume", url, &stream, environment);
    let consumed = consume.args(["--group", &stream, "--count", "1"]).output_for("");
    [&produced, &consumed].iter().for_each(|finished| assert_discreet(&finished.stderr));
    assert_eq!([produced.text(), consumed.text()], ["", "hi\n"]);
}

#[track_caller]
pub(crate) fn is_refused(url: &str, words: &str) {
    let finished = command("produce", url, "orders", &[]).output_for("hi\n");
    assert_discreet(&finished.stderr);
    let error = finished.failed_with(words).stderr.lines().last().unwrap().to_owned();
    assert!(error.contains(words), "{error}");
}
