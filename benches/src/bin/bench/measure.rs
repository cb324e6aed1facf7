//! Times processes from outside, from their start to their end.

use std::{
    fs::File,
    io::Read,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc::{RecvTimeoutError, channel},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

const LONGEST_RUN: Duration = Duration::from_secs(600);
const KEPT_OUTPUT: usize = 16 << 20;

pub(crate) struct Measured {
    pub(crate) seconds: f64,
    /// The whole process's seconds, if those above are from its first record.
    pub(crate) with_start_up: Option<f64>,
    pub(crate) cpu_seconds: f64,
    /// Of the largest process.
    pub(crate) peak_mebibytes: f64,
    pub(crate) printed: String,
    pub(crate) lines: usize,
}

/// Runs the commands as one pipe, which reads `input` if there is one.
pub(crate) fn measure(commands: Vec<Command>, input: Option<&Path>) -> Result<Measured> {
    let (cpu_before, started) = (childrens_cpu_seconds()?, Instant::now());
    let (mut children, mut pipe) = (Vec::new(), None);
    for mut command in commands {
        let first = || input.map_or(Ok(Stdio::null()), |input| File::open(input).map(Stdio::from));
        command.stdin(pipe.take().map_or_else(first, |pipe| Ok(Stdio::from(pipe)))?);
        let mut child = command
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {command:?}"))?;
        pipe = child.stdout.take();
        children.push(child);
    }
    let (ids, (running, ended)) =
        (children.iter().map(Pid::from_child).collect::<Vec<_>>(), channel::<()>());
    let watcher = std::thread::spawn(move || {
        let mut peak = 0;
        while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
            peak = ids.iter().filter_map(|&id| peak_kibibytes(id)).fold(peak, u64::max);
            if started.elapsed() > LONGEST_RUN {
                ids.iter().for_each(|&id| _ = kill_process(id, Signal::KILL));
            }
        }
        peak
    });

    let (mut output, mut buffer) = (pipe.context("no command")?, vec![0; 1 << 16]);
    let (mut printed, mut lines) = (Vec::new(), 0);
    while let count @ 1.. = output.read(&mut buffer)? {
        lines += memchr::memchr_iter(b'\n', &buffer[..count]).count();
        if input.is_none() && printed.len() < KEPT_OUTPUT {
            printed.extend_from_slice(&buffer[..count]);
        }
    }
    drop(running);
    let peak = watcher.join().unwrap_or_default();
    for mut child in children {
        let status = child.wait()?;
        ensure!(status.success(), "a program ended with {status}");
    }
    Ok(Measured {
        seconds: started.elapsed().as_secs_f64(),
        with_start_up: None,
        cpu_seconds: childrens_cpu_seconds()? - cpu_before,
        peak_mebibytes: peak as f64 / 1024.0,
        printed: String::from_utf8_lossy(&printed).into_owned(),
        lines,
    })
}

fn peak_kibibytes(id: Pid) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", id.as_raw_nonzero())).ok()?;
    status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

/// Linux counts it in hundredths.
fn childrens_cpu_seconds() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat").context("the benchmark needs Linux")?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    Ok(fields.skip(13).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}
