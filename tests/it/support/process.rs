//! Running the project's programs, with deadlines, and leaving none behind.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    path::PathBuf,
    process::{Child, ChildStdin, ChildStdout, Command, Stdio},
    sync::{LazyLock, mpsc},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::{PATIENCE, repository, wait_until};

/// Cargo builds other packages' programs for no test, so this does, and they are never stale.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = PathBuf::from(env!("CARGO_BIN_EXE_test-worker")).parent().unwrap().to_owned();
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--quiet", "--workspace", "--bins", "--examples"])
        .current_dir(repository());
    cargo.args(directory.ends_with("release").then_some("--release"));
    // Build scripts that watch these would otherwise run again.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    assert!(cargo.status().unwrap().success(), "the programs do not build");
    directory
});

fn program(path: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(BUILT.join(path));
    command.args(arguments);
    command
}

pub(crate) fn sea(arguments: &[&str]) -> Command {
    program("sea-streamer", arguments)
}

pub(crate) fn worker(arguments: &[&str]) -> Command {
    program("test-worker", arguments)
}

pub(crate) fn example(name: &str, arguments: &[&str]) -> Command {
    program(&format!("examples/{name}"), arguments)
}

pub(crate) trait Run {
    /// Starts it with pipes for stdin and stdout.
    fn start(&mut self) -> Process {
        self.start_writing_to(Stdio::piped())
    }

    fn start_writing_to(&mut self, stdout: impl Into<Stdio>) -> Process;

    /// Runs it to its end with this input.
    #[track_caller]
    fn output_for(&mut self, input: impl AsRef<[u8]>) -> Finished {
        let stdout = NamedTempFile::new().unwrap();
        let mut process = self.start_writing_to(File::create(&stdout).unwrap());
        let (mut stdin, input) = (process.take_stdin(), input.as_ref().to_vec());
        // A program that refuses its input may end before reading it all.
        std::thread::spawn(move || _ = stdin.write_all(&input));
        let finished = process.finish();
        Finished { stdout: std::fs::read(&stdout).unwrap(), ..finished }
    }
}

impl Run for Command {
    fn start_writing_to(&mut self, stdout: impl Into<Stdio>) -> Process {
        let stderr = NamedTempFile::new().unwrap();
        let command =
            self.stdin(Stdio::piped()).stdout(stdout).stderr(File::create(&stderr).unwrap());
        let child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Process { child, stderr, lines: None }
    }
}

pub(crate) struct Process {
    child: Child,
    stderr: NamedTempFile,
    lines: Option<mpsc::Receiver<String>>,
}

impl Process {
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn write(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub(crate) fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    pub(crate) fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().unwrap()
    }

    #[track_caller]
    pub(crate) fn line(&mut self) -> String {
        if self.lines.is_none() {
            let (sender, lines) = mpsc::sync_channel(1024);
            let stdout = BufReader::new(self.take_stdout());
            std::thread::spawn(move || {
                stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
            });
            self.lines = Some(lines);
        }
        let line = self.lines.as_ref().unwrap().recv_timeout(PATIENCE);
        line.unwrap_or_else(|error| panic!("no line: {error}; stderr: {}", self.stderr()))
    }

    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for its end. Its stdin stays open, and any unread output must fit in the pipe.
    #[track_caller]
    pub(crate) fn finish(mut self) -> Finished {
        wait_until(|| self.has_ended());
        let mut stdout = Vec::new();
        self.child.stdout.take().map(|mut pipe| pipe.read_to_end(&mut stdout));
        let code = self.child.try_wait().unwrap().and_then(|status| status.code());
        Finished { code, stdout, stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("stderr of process {}:\n{}", self.id(), self.stderr());
        }
    }
}

pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Finished {
    /// Its output; it must have succeeded.
    #[track_caller]
    pub(crate) fn bytes(self) -> Vec<u8> {
        assert_eq!(self.code, Some(0), "stderr: {}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub(crate) fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub(crate) fn json(self) -> serde_json::Value {
        serde_json::from_slice(&self.bytes()).unwrap()
    }

    /// It must have failed, without a panic, with these words on stderr.
    #[track_caller]
    pub(crate) fn failed_with(self, words: &str) -> Self {
        assert!(
            matches!(self.code, Some(1 | 2)),
            "exit code {:?}; stderr: {}",
            self.code,
            self.stderr
        );
        assert!(self.stderr.contains(words), "{words:?} is not in: {}", self.stderr);
        self
    }
}
