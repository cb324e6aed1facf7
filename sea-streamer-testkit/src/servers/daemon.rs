use std::{
    fs::File,
    net::TcpStream,
    path::Path,
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::wait_for;

/// A server's process and its directory.
#[derive(Debug)]
pub struct Daemon {
    command: Command,
    process: Child,
    /// The signals that shut it down in good order, and that end it at once.
    pub(super) endings: (Signal, Signal),
    port: u16,
    directory: TempDir,
}

impl Daemon {
    pub(super) fn spawn(mut command: Command, port: u16, directory: TempDir) -> Self {
        let log = File::options().append(true).create(true).open(directory.path().join("log"));
        let log = log.expect("a log file");
        command.current_dir(&directory).stdin(Stdio::null());
        command.stdout(log.try_clone().expect("a log file")).stderr(log);
        Self {
            process: launch(&mut command),
            endings: (Signal::TERM, Signal::KILL),
            command,
            port,
            directory,
        }
    }

    pub(super) fn await_listening(&mut self) {
        wait_for("a server to listen", || {
            assert!(
                !self.has_ended(),
                "{:?} did not start:\n{}",
                self.command.get_program(),
                self.log()
            );
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
    }

    fn has_ended(&mut self) -> bool {
        self.process.try_wait().expect("its status").is_some()
    }

    fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its number may be another process's.
        if !self.has_ended() {
            let parent = Pid::from_child(&self.process);
            _ = kill_process(parent, signal);
            // PostgreSQL serves each connection from a child, which a stalled machine would stop too.
            let children = format!("/proc/{0}/task/{0}/children", self.process.id());
            let children = std::fs::read_to_string(children)
                .ok()
                .filter(|_| matches!(signal, Signal::STOP | Signal::CONT));
            let children = children.iter().flat_map(|ids| ids.split_whitespace());
            children
                .filter_map(|id| Pid::from_raw(id.parse().ok()?))
                .for_each(|child| _ = kill_process(child, signal));
        }
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Where it keeps its files.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        let log = std::fs::read(self.directory().join("log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    /// Kills it as a crash would.
    pub fn kill(&mut self) {
        self.signal(self.endings.1);
        self.thaw();
        _ = self.process.wait();
    }

    /// Has it shut down in good order, and waits for that.
    pub fn stop(&mut self) {
        self.signal(self.endings.0);
        wait_for("a server to shut down", || self.has_ended());
    }

    /// Suspends it with its connections open, as a stalled machine would be.
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    /// Ends a [`freeze`](Self::freeze).
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Kills it, and starts it again with the same port and files.
    pub fn restart(&mut self) {
        self.kill();
        self.process = launch(&mut self.command);
        self.await_listening();
    }
}

fn launch(command: &mut Command) -> Child {
    command
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()))
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "the server on port {} ended with:\n{}",
                self.port,
                lines[lines.len().saturating_sub(15)..].join("\n")
            );
        }
    }
}
