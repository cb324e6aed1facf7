//! The client processes of one run.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal, kill_process};

use crate::client::Role::{self, *};

pub(crate) const ROLES: [Role; 7] =
    [Producer, Producer, Consumer, Consumer, Relay, Relay, Transactor];

pub(crate) struct Crew {
    url: String,
    directory: PathBuf,
    rate: u32,
    started: u32,
    /// One for each of the roles, with its log.
    members: Vec<(Child, PathBuf)>,
}

impl Crew {
    pub(crate) fn start(url: &str, directory: &Path, rate: u32) -> Result<Self> {
        let mut crew = Self {
            url: url.into(),
            directory: directory.into(),
            rate,
            started: 0,
            members: Vec::new(),
        };
        for role in ROLES {
            let member = crew.spawn(role)?;
            crew.members.push(member);
        }
        Ok(crew)
    }

    fn spawn(&mut self, role: Role) -> Result<(Child, PathBuf)> {
        self.started += 1;
        let role = format!("{role:?}").to_lowercase();
        let log = self.directory.join(format!("{role}-{}.log", self.started));
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["client", &role, &self.url]).arg(self.directory.join("history"));
        command.args([self.started, self.rate].map(|number| number.to_string()));
        Ok((command.stdin(Stdio::piped()).stderr(File::create(&log)?).spawn()?, log))
    }

    pub(crate) fn kill_and_replace(&mut self, place: usize) -> Result<()> {
        self.members[place].0.kill()?;
        self.members[place].0.wait()?;
        self.members[place] = self.spawn(ROLES[place])?;
        Ok(())
    }

    pub(crate) fn signal(&self, place: usize, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.members[place].0), signal)?)
    }

    /// Asks the clients that write new messages to finish.
    pub(crate) fn stop_writers(&mut self) {
        for ((child, _), role) in self.members.iter_mut().zip(ROLES) {
            child.stdin.take_if(|_| matches!(role, Producer | Transactor));
        }
    }

    /// Whether all that were asked to finish have. No fault is a reason for any other to end.
    pub(crate) fn check(&mut self) -> Result<bool> {
        let mut have_finished = true;
        for (child, log) in &mut self.members {
            match child.try_wait()? {
                Some(status) if !status.success() || child.stdin.is_some() => {
                    let said = std::fs::read_to_string(log)?;
                    bail!(
                        "a client ended with {status}: {}",
                        said.lines().last().unwrap_or_default()
                    );
                }
                status => have_finished &= status.is_some() || child.stdin.is_some(),
            }
        }
        Ok(have_finished)
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        for (child, _) in &mut self.members {
            _ = (child.kill(), child.wait());
        }
    }
}
