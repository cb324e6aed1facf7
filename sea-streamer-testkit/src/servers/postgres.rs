use std::{
    ops::{Deref, DerefMut},
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use super::{Daemon, free_port, from_env, wait_for};

/// PostgreSQL will not run as root, so root runs it as nobody.
const NOBODY: u32 = 65_534;

/// A PostgreSQL server of one test's own, whose user `postgres` needs no password.
#[derive(Debug)]
pub struct Postgres(Daemon);

fn program(name: &str) -> Command {
    let mut command = Command::new(PathBuf::from(from_env("POSTGRES_PROGRAMS")).join(name));
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir("/");
    command
}

fn hand_over(path: &Path) {
    if geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).expect("a new owner");
    }
}

fn try_psql(url: &str, sql: &str) -> Result<String, String> {
    let output = program("psql")
        .args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-d", url, "-c", sql])
        .output()
        .expect("psql");
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// What `psql` prints for statements that must succeed, with `|` between columns.
#[track_caller]
pub fn psql(url: &str, sql: &str) -> String {
    match try_psql(url, sql) {
        Ok(printed) => printed,
        Err(error) => panic!("{sql}: {error}"),
    }
}

impl Postgres {
    /// Starts it with `wal_level = logical` and further settings, such as `fsync=off`. `files` are put into
    /// its data directory, each with its name.
    pub fn start(settings: &[&str], files: &[(&str, &[u8])]) -> Self {
        let (port, directory) = (free_port(), TempDir::new().expect("a directory"));
        let data = directory.path().join("data");
        hand_over(directory.path());
        let mut initdb = program("initdb");
        let made = initdb
            .args(["-N", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "-D"])
            .arg(&data);
        let made = made.output().expect("initdb");
        assert!(made.status.success(), "{made:?}");
        for (name, content) in files {
            let path = data.join(name);
            std::fs::write(&path, content).expect("a file");
            std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600))
                .expect("a mode");
            hand_over(&path);
        }
        let mut command = program("postgres");
        command.arg("-D").arg(data).args(["-p", &port.to_string(), "-h", "127.0.0.1", "-k", ""]);
        command
            .args(["wal_level=logical"].iter().chain(settings).flat_map(|setting| ["-c", setting]));
        let mut server = Self(Daemon::spawn(command, port, directory));
        // SIGKILL would leave its children running. SIGQUIT ends them all, and the next start has to recover.
        server.0.endings = (Signal::INT, Signal::QUIT);
        server.0.await_listening();
        server.await_health();
        server
    }

    /// The URL of its database `postgres`.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port())
    }

    /// Waits until it has recovered.
    pub fn await_health(&self) {
        wait_for("PostgreSQL to take connections", || try_psql(&self.url(), "SELECT 1").is_ok());
    }
}

impl Deref for Postgres {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.0
    }
}

impl DerefMut for Postgres {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.0
    }
}
