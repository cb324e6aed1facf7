//! Shows operators a task's watermark, and which shard holds it back.

use sea_streamer_types::{
    ShardId, StreamName,
    telemetry::{Reading, WATERMARK, WATERMARK_HELD_BY},
};

use super::layout::StagePlan;
use crate::topology::event::NO_TIME;

pub(super) struct Gauges {
    watermark: Reading,
    held_by: Vec<(StreamName, Reading)>,
}

impl Gauges {
    pub(super) fn new(group: &str, plan: &StagePlan, index: u32) -> Self {
        let task = plan.task_name(index);
        let held_by = |stream: &StreamName| {
            let labels = [("group", group), ("task", &task), ("stream", stream)];
            (stream.clone(), WATERMARK_HELD_BY.reading(&labels))
        };
        Self {
            watermark: WATERMARK.reading(&[("group", group), ("task", &task)]),
            held_by: plan.origins.iter().map(|origin| held_by(&origin.stream)).collect(),
        }
    }

    pub(super) fn show(&self, time: i64, slowest: Option<ShardId>) {
        self.watermark.set((time != NO_TIME).then_some(time as f64));
        for (stream, reading) in &self.held_by {
            let ours = slowest.as_ref().filter(|shard| shard.stream() == stream);
            reading.set(ours.map(|shard| shard.index().into()));
        }
    }
}
