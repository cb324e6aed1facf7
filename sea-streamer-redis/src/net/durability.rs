//! Waiting for replicas and for the append-only file.

use sea_streamer_types::{Error, ErrorKind, Result};

use super::BLOCK_MILLIS;
use crate::{
    RedisOptions, keys,
    slot::Slot,
    wire::{Pipeline, Reply},
};

#[derive(Clone, Copy)]
pub(super) struct Durability {
    replicas: u32,
    fsync: bool,
}

impl Durability {
    pub(super) fn of(options: &RedisOptions) -> Option<Self> {
        let (replicas, fsync) = (options.wait_replicas, options.wait_fsync);
        (replicas > 0 || fsync).then_some(Self { replicas, fsync })
    }

    /// A wait covers what came before its own connection's last write, so a reader has to make one.
    pub(super) fn barrier(pipeline: &mut Pipeline, slot: Slot) {
        pipeline.cmd("SET").key(&keys::barrier(slot)).arg((1, "PX", 10 * BLOCK_MILLIS));
    }

    pub(super) fn wait(self, pipeline: &mut Pipeline) {
        match self.fsync {
            true => pipeline.cmd(("WAITAOF", 1, self.replicas, BLOCK_MILLIS)),
            false => pipeline.cmd(("WAIT", self.replicas, BLOCK_MILLIS)),
        };
    }

    pub(super) fn check(self, reply: Reply) -> Result<()> {
        let (files, replicas) = match self.fsync {
            true => reply
                .tuple()
                .and_then(|[files, replicas]| Ok((files.number()?, replicas.number()?)))?,
            false => (1, reply.number()?),
        };
        let problem = if replicas < u64::from(self.replicas) {
            format!("{replicas} replica(s) confirmed in time, of wait_replicas={}", self.replicas)
        } else if files == 0 {
            "the append-only file was not synced in time".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unavailable, problem))
    }
}
