mod access;
#[cfg(target_os = "linux")]
mod memory;
mod process;
mod web;

use std::{ffi::OsStr, path::Path, process::Command, time::Duration, time::Instant};

pub(crate) use access::{
    PASSWORD, WRONG_PASSWORD, documented_redis_user, is_admitted, is_refused, secret_file,
};
#[cfg(target_os = "linux")]
pub(crate) use memory::Memory;
pub(crate) use process::{Finished, Process, Run, example, sea, worker};
use sea_streamer::{Message, SeaStreamer};
pub(crate) use sea_streamer_testkit::{
    Fixture, PATIENCE,
    servers::{Proxy, kafka_url, postgres_url, psql, redis_url},
    soon, unique_name,
};
pub(crate) use web::serve_web;

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A database file that does not exist yet, in a directory that each run empties.
pub(crate) fn sqlite_path() -> String {
    static DIRECTORY: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        let directory = format!("{}/databases", env!("CARGO_TARGET_TMPDIR"));
        _ = std::fs::remove_dir_all(&directory);
        std::fs::create_dir_all(&directory).unwrap();
        directory
    });
    format!("{}/{}.db", *DIRECTORY, unique_name("test"))
}

pub(crate) fn sqlite_url() -> String {
    format!("sqlite://{}", sqlite_path())
}

/// Defines a test for each server that stores messages, from a function of the server's URL.
macro_rules! on_each_server {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn redis() {
                super::$test(&crate::support::redis_url());
            }

            #[test]
            fn sqlite() {
                super::$test(&crate::support::sqlite_url());
            }

            #[test]
            fn kafka() {
                super::$test(&crate::support::kafka_url());
            }
        }
    )*};
}
pub(crate) use on_each_server;

/// Runs async test code against the server at `url`.
pub(crate) fn with(url: &str, test: impl AsyncFnOnce(&Fixture)) {
    sea_streamer_testkit::run(async { SeaStreamer::connect(url).await.unwrap() }, test);
}

/// The URL of a stream that does not exist yet.
pub(crate) fn fresh_url(server: &str) -> String {
    format!("{server}/{}", unique_name("stream"))
}

pub(crate) fn numbered_lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

pub(crate) fn texts(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(|message| message.text().unwrap()).collect()
}

#[track_caller]
pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "waited too long");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// What `redis-cli` prints for a command.
#[track_caller]
pub(crate) fn redis_cli(url: &str, arguments: &[impl AsRef<OsStr>]) -> String {
    Command::new("redis-cli")
        .args(["--no-auth-warning", "-u", url])
        .args(arguments)
        .output_for("")
        .text()
}

/// One of Kafka's own Java tools, aimed at the shared cluster.
pub(crate) fn kafka_tool(class: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(repository().join("scripts/servers"));
    command.args(["kafka-tool", class, "--bootstrap-server", &kafka_brokers()]).args(arguments);
    command
}

pub(crate) fn kafka_brokers() -> String {
    kafka_url().replace("kafka://", "")
}

/// The total lag that `group describe` shows.
pub(crate) fn lag(url: &str, group: &str) -> u64 {
    let described = sea(&["group", "describe", url, group, "--json"]).output_for("").json();
    described["lag"].as_u64().unwrap()
}
