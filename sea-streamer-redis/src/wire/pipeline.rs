//! A pipeline of redis-rs, with what routing needs to know of each command.

use std::ops::Range;

use redis::{Cmd, RedisWrite, ToRedisArgs};

use crate::{
    page::READ_BYTES,
    slot::{self, Slot},
};

/// Twice what a read aims at, so that ordinary variation stays within it.
const SIEVE_BUDGET: usize = 2 * READ_BYTES;

#[derive(Clone, Default)]
pub(crate) struct Pipeline {
    pub(crate) commands: redis::Pipeline,
    pub(crate) units: Vec<Unit>,
    pub(crate) confirm: Option<Confirm>,
    /// The bytes of each node's replies after which entries are made hollow.
    pub(crate) budget: Option<usize>,
    is_in_transaction: bool,
}

/// Commands that go to one node together and have one result: a single command, or a transaction.
#[derive(Clone)]
pub(crate) struct Unit {
    pub(crate) commands: Range<usize>,
    pub(crate) slot: Option<Slot>,
}

/// What has to reach the replicas or the disk, if the URL asks for that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Confirm {
    Writes,
    Reads,
}

impl Pipeline {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    pub(crate) fn confirming(confirm: Confirm) -> Self {
        Self { confirm: Some(confirm), ..Self::default() }
    }

    /// Has the entries in its replies bounded in bytes, by a [`Sieve`](super::Sieve).
    pub(crate) fn sieved(self) -> Self {
        self.sieved_for(1)
    }

    /// [`sieved`](Self::sieved), for a read of `factor` times the usual size.
    pub(crate) fn sieved_for(self, factor: usize) -> Self {
        Self { budget: Some(factor * SIEVE_BUDGET), ..self }
    }

    fn add(&mut self, command: Cmd) -> &mut Self {
        let place = self.commands.add_command(command).len() - 1;
        match self.units.last_mut().filter(|_| self.is_in_transaction) {
            Some(unit) => unit.commands.end += 1,
            None => self.units.push(Unit { commands: place..place + 1, slot: None }),
        }
        self
    }

    fn route(&mut self, slot: Option<Slot>) -> &mut Self {
        if let Some(unit) = self.units.last_mut() {
            unit.slot = unit.slot.or(slot);
        }
        self
    }

    /// Begins a command.
    pub(crate) fn cmd(&mut self, words: impl ToRedisArgs) -> &mut Self {
        self.add(Cmd::new()).arg(words)
    }

    /// Adds a whole command, more quickly than argument by argument.
    #[inline]
    pub(crate) fn whole(&mut self, slot: Slot, arguments: &[&[u8]]) {
        let bytes = arguments.iter().map(|argument| argument.len()).sum();
        let mut command = Cmd::with_capacity(arguments.len(), bytes);
        arguments.iter().for_each(|argument| command.write_arg(argument));
        self.add(command).route(Some(slot));
    }

    pub(crate) fn arg(&mut self, arguments: impl ToRedisArgs) -> &mut Self {
        self.commands.arg(arguments);
        self
    }

    /// Adds an argument that also decides which node the command goes to.
    pub(crate) fn key(&mut self, key: &str) -> &mut Self {
        self.arg(key).route(Some(slot::of(key)))
    }

    /// [`key`](Self::key) for several, which must share a slot.
    pub(crate) fn keys(&mut self, keys: &[impl AsRef<str>]) -> &mut Self {
        keys.iter().for_each(|key| _ = self.arg(key.as_ref()));
        self.route(keys.first().map(|key| slot::of(key.as_ref())))
    }

    pub(crate) fn eval(&mut self, script: &str, keys: &[impl AsRef<str>]) -> &mut Self {
        self.cmd(("EVAL", script, keys.len())).keys(keys)
    }

    /// Its result is that of `EXEC`, or the refusal that discarded it.
    pub(crate) fn transaction(&mut self, commands: impl FnOnce(&mut Self)) -> &mut Self {
        self.cmd("MULTI").is_in_transaction = true;
        commands(self);
        self.cmd("EXEC").is_in_transaction = false;
        self
    }
}
