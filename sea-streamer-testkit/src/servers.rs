//! Real servers for tests. A missing one is a failure, never a skip.

use std::{
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::PATIENCE;

fn from_env(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| {
        panic!("{name} is not set; run scripts/test, or first `export $(scripts/servers up)`")
    })
}

/// The shared Redis server, from `REDIS_URL`.
pub fn redis_url() -> String {
    from_env("REDIS_URL")
}

/// The shared Kafka cluster, from `KAFKA_URL`.
pub fn kafka_url() -> String {
    from_env("KAFKA_URL")
}

/// A loopback port that nothing listens on.
pub fn free_port() -> u16 {
    // Below the range that the kernel hands to outgoing connections, so it stays free.
    let mut candidates = std::iter::repeat_with(|| fastrand::u16(15_000..30_000)).take(1000);
    candidates.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).expect("a free port")
}

/// A Redis server of one test's own, on loopback. Dropping it kills it.
#[derive(Debug)]
pub struct RedisServer {
    process: Child,
    port: u16,
    arguments: Vec<String>,
    directory: TempDir,
}

impl RedisServer {
    /// Starts `redis-server`, or the program in `REDIS_SERVER`, with further arguments.
    pub fn start(arguments: &[&str]) -> Self {
        let (port, directory) = (free_port(), TempDir::new().expect("a directory"));
        let arguments: Vec<_> = arguments.iter().map(|argument| argument.to_string()).collect();
        Self { process: launch(port, &directory, &arguments), port, arguments, directory }
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its URL, without credentials.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Kills it as a crash would.
    pub fn kill(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }

    /// Kills it, and starts it again with the same port and files.
    pub fn restart(&mut self) {
        self.kill();
        self.process = launch(self.port, &self.directory, &self.arguments);
    }
}

fn launch(port: u16, directory: &TempDir, arguments: &[String]) -> Child {
    let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
    let mut process = Command::new(&program)
        .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""])
        .args(arguments)
        .current_dir(directory)
        .stdout(Stdio::null())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    let started = Instant::now();
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        let has_ended = process.try_wait().expect("its status").is_some();
        assert!(!has_ended && started.elapsed() < PATIENCE, "{program} did not start");
        std::thread::sleep(Duration::from_millis(5));
    }
    process
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}
