use std::{
    fmt::Display,
    ops::{Deref, DerefMut},
    process::Command,
};

use tempfile::TempDir;

use super::{Daemon, free_port, url_of};

/// A Redis server of one test's own.
#[derive(Debug)]
pub struct RedisServer(Daemon);

impl RedisServer {
    /// Starts `redis-server`, or the program in `REDIS_SERVER`, with further arguments.
    pub fn start(arguments: &[&str]) -> Self {
        Self::configured("save ''\n", arguments)
    }

    /// Redis rewrites the file, and so remembers its role through a restart.
    pub(super) fn configured(file: &str, arguments: &[&str]) -> Self {
        let (port, directory) = (free_port(), TempDir::new().expect("a directory"));
        let settings = format!("bind 127.0.0.1\nport {port}\n{file}");
        std::fs::write(directory.path().join("redis.conf"), settings).expect("a file");
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.arg("redis.conf").args(arguments);
        let mut daemon = Daemon::spawn(command, port, directory);
        daemon.await_listening();
        Self(daemon)
    }

    /// Its URL, without credentials.
    pub fn url(&self) -> String {
        url_of("redis", [self.port()])
    }

    /// What `redis-cli` prints for a command of words that have no spaces, trimmed.
    pub fn ask(&self, command: impl Display) -> String {
        let mut cli = Command::new("redis-cli");
        cli.args(["-h", "127.0.0.1", "-p", &self.port().to_string()])
            .args(command.to_string().split(' '));
        let output = cli.output().expect("redis-cli");
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    #[track_caller]
    pub(super) fn order(&self, command: impl Display) {
        let answer = self.ask(&command);
        assert!(answer.starts_with("OK"), "{command}: {answer}");
    }

    /// Whether it is a primary.
    pub fn is_primary(&self) -> bool {
        self.ask("ROLE").starts_with("master")
    }

    /// Waits until a server without replicas has loaded its data.
    pub fn await_health(&self) {
        super::wait_for("Redis to load its data", || self.is_in_step(0));
    }

    /// Whether it has loaded its data, and is a primary with `replicas` or a replica in step.
    pub(super) fn is_in_step(&self, replicas: usize) -> bool {
        let info = self.ask("INFO replication persistence");
        let is_linked = match info.contains("role:master") {
            true => info.matches("state=online").count() == replicas,
            false => info.contains("master_link_status:up"),
        };
        is_linked
            && ["\nloading:0", "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"]
                .iter()
                .all(|line| info.contains(line))
    }
}

/// What lets a replica catch up at once, and from the backlog.
pub(super) const REPLICATION: &str =
    "save ''\nrepl-diskless-sync-delay 0\nrepl-backlog-size 32mb\n";

impl Deref for RedisServer {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.0
    }
}

impl DerefMut for RedisServer {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.0
    }
}
