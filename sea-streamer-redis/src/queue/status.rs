//! Where a work queue's group stands in each shard, and what it has lost there.

use sea_streamer_types::{Error, Loss, Message, Result, ShardId};

use super::{
    Seen, Source, WorkQueue,
    scripts::{CORRECT, RECORDED_LOSSES},
};
use crate::{
    extent::id_before,
    group::entries_read,
    wire::{Confirm, Pipeline, Reply, unexpected},
};

impl WorkQueue {
    pub(super) fn seen(&self, shard: &ShardId) -> Seen {
        self.progress.lock().seen.get(shard).copied().unwrap_or_default()
    }

    fn loss(&self, shard: &ShardId, loss: Loss) -> Error {
        self.redis.server.address.loss(shard, loss)
    }

    /// The error for entries that were removed while no live member held them.
    pub(super) fn unacknowledged(&self, shard: &ShardId, count: u64) -> Option<Result<Message>> {
        let error = || self.loss(shard, Loss::Trimmed(Some(count)));
        (count > 0).then(|| Err(error().context("claimed, but never acknowledged")))
    }

    /// Takes the losses that have been returned off the record.
    pub(super) async fn settle_losses(&self) -> Result<()> {
        let mut pipeline = Pipeline::new();
        for shard in &self.progress.lock().reported {
            self.script(&mut pipeline, RECORDED_LOSSES, shard);
            pipeline.arg(1);
        }
        if !pipeline.units.is_empty() {
            self.redis.control.all_ok(&pipeline).await?;
            self.progress.lock().reported.clear();
        }
        Ok(())
    }

    /// Finds the losses that a script has passed, but whose reply this or an earlier member never got.
    pub(super) async fn recall_losses(
        &self,
        sources: &[Source],
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        if sources.is_empty() || !self.progress.lock().may_have_missed_a_reply {
            return Ok(());
        }
        let mut pipeline = Pipeline::new();
        for (shard, _) in sources {
            self.script(&mut pipeline, RECORDED_LOSSES, shard);
            pipeline.arg(0);
        }
        for ((shard, _), verdicts) in sources.iter().zip(self.redis.control.run(&pipeline).await?) {
            for verdict in verdicts.list()? {
                let loss = match verdict.text()?.as_str() {
                    "ungrouped" => Loss::Replaced,
                    "ahead" => Loss::RolledBack,
                    _ => Loss::Trimmed(None),
                };
                found.push(Err(self.loss(shard, loss)));
            }
        }
        self.progress.lock().may_have_missed_a_reply = false;
        Ok(())
    }

    /// Checks positions that a consumer of whole shards stored, perhaps after their stream was replaced.
    /// A work queue's own cannot outlive their stream.
    pub(super) async fn check_new_shards(
        &self,
        sources: &[Source],
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let shards: Vec<_> = {
            let (progress, shards) = (self.progress.lock(), sources.iter().map(|(shard, _)| shard));
            shards.filter(|shard| !progress.seen.contains_key(shard)).cloned().collect()
        };
        if shards.is_empty() {
            return Ok(());
        }
        let positions = self.redis.group_positions(&self.group, &shards).await?;
        let stored: Vec<_> = (shards.iter().zip(positions))
            .filter_map(|(shard, at)| {
                Some((shard.clone(), at.filter(|at| at.previous().is_some())?))
            })
            .collect();
        for ((shard, at), (to, loss)) in stored.iter().zip(self.redis.check(&stored).await?) {
            let Some(loss) = loss else { continue };
            let mut pipeline = Pipeline::confirming(Confirm::Writes);
            self.script(&mut pipeline, &CORRECT, shard);
            pipeline.arg((id_before(*at), id_before(to), entries_read(to)));
            if self.redis.durable.one(&pipeline).await?.number().is_ok_and(|moved| moved == 1) {
                found.push(Err(self.loss(shard, loss)));
            }
        }
        self.progress.lock().seen.extend(shards.into_iter().map(|shard| (shard, Seen::default())));
        Ok(())
    }

    /// Remembers a reply to `STATUS`, and returns the loss that it tells of.
    pub(super) async fn note_status(
        &self,
        shard: &ShardId,
        status: Reply,
    ) -> Result<Option<Error>> {
        let [verdict, last, count] = status.tuple()?;
        let (verdict, last, count) = (verdict.text()?, last.id()?, count.number()?);
        let before = self.seen(shard);
        let mut seen = Seen { delivered: (verdict != "gone").then_some(last), ..before };
        let mut loss = match verdict.as_str() {
            "gone" | "ungrouped" if before.delivered.is_none() => {
                self.progress.lock().reported.extend((verdict != "gone").then(|| shard.clone()));
                None
            }
            "gone" => Some(self.loss(shard, Loss::Replaced)),
            "ungrouped" => {
                let cause = format!("group {:?} was deleted, alone or with its stream", self.group);
                Some(self.loss(shard, Loss::Replaced).context(cause))
            }
            "ahead" => Some(self.loss(shard, Loss::RolledBack)),
            "truncated" => Some(self.loss(shard, Loss::Truncated)),
            "trimmed" => Some(self.loss(shard, Loss::Trimmed(Some(count).filter(|&n| n > 0)))),
            "doubtful" if !before.is_doubted => {
                seen.is_doubted = true;
                let group = &self.group;
                tracing::warn!(
                    "{shard} was trimmed past group {group:?}, so unread messages may be lost"
                );
                None
            }
            "doubtful" | "sound" => None,
            _ => return Err(unexpected("a verdict")),
        };
        // A group goes back with its stream, and also when it is merely told to read again.
        if let Some(taken) = before.taken.filter(|taken| last.successor() < taken.next) {
            seen.taken = None;
            // What this read has claimed must not be dropped because a further question fails.
            if loss.is_none()
                && let Ok(checked) = self.redis.check(&[(shard.clone(), taken)]).await
                && checked.iter().any(|(_, loss)| loss.is_some())
            {
                loss = Some(self.loss(shard, Loss::Truncated));
            }
        }
        seen.taken = seen.taken.filter(|_| loss.is_none());
        self.progress.lock().seen.insert(shard.clone(), seen);
        Ok(loss)
    }
}
