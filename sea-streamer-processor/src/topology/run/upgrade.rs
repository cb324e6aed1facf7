//! Whether a topology may take over what earlier ones have stored.

use std::time::Duration;

use sea_streamer_types::{Error, ErrorKind, Result, Streamer, internal::Backoff};

use super::{
    layout::Layout,
    manifest::{Manifest, NAME},
};
use crate::{checkpoint::RESET_ADVICE, wrong};

const PATIENCE: Duration = Duration::from_secs(60);

impl Manifest {
    /// The wording of the parts is a stored format: it is compared with that of earlier runs.
    fn of(layout: &Layout) -> Self {
        let mut manifest = Self { version: 1, ..Self::default() };
        for stage in layout.stages.iter().filter(|stage| !stage.is_global) {
            let tasks =
                format!("{} task(s) of {:?}", stage.tasks, stage.origins[stage.lead].stream);
            for origin in &stage.origins {
                manifest.parts.insert(
                    format!("stream {:?}", origin.stream),
                    format!("{} shard(s) read by {tasks}", origin.shards),
                );
            }
            for (name, label) in &stage.stores {
                manifest.parts.insert(format!("store {name:?}"), format!("{label}, in {tasks}"));
            }
            manifest.tasks.extend((0..stage.tasks).map(|index| stage.task_name(index)));
        }
        manifest.repartitions =
            layout.repartitions().map(|repartition| repartition.stream.to_string()).collect();
        manifest
    }

    /// Parts may be added, and begin empty.
    fn conflict_with(&self, earlier: &Self) -> Option<String> {
        let changed = earlier.parts.iter().find(|(part, was)| self.parts.get(*part) != Some(was));
        let changed = changed.map(|(part, was)| {
            format!(
                "{part} was {was}, and is now {}",
                self.parts.get(part).map_or("gone", String::as_str)
            )
        });
        earlier.is_being_reset.then(|| "a reset of it was interrupted".to_owned()).or(changed)
    }
}

/// Refuses a topology, or a number of shards, that would misread what is stored.
pub(super) async fn check_and_record(layout: &Layout) -> Result<()> {
    let Some(state_server) = &layout.state_server else { return Ok(()) };
    let (ours, started, mut backoff) =
        (Manifest::of(layout), tokio::time::Instant::now(), Backoff::new("recording the topology"));
    let attempt = async || {
        let mut task = state_server
            .streamer
            .open_task(&state_server.name, NAME, state_server.task_options())
            .await?;
        let stored = Manifest::read(&mut task).await?;
        if let Some(conflict) = stored.as_ref().and_then(|stored| ours.conflict_with(stored)) {
            return Err(wrong(format!(
                "the state of {:?} would be misread: {conflict}; {RESET_ADVICE}, or use another group",
                state_server.name
            )));
        }
        if stored.as_ref() == Some(&ours) { Ok(()) } else { ours.write(&mut task).await }
    };
    // Instances that start together fence each other.
    let may_pass = |error: &Error| {
        error.is_retryable()
            || matches!(error.kind(), ErrorKind::Fenced | ErrorKind::OutcomeUnknown)
    };
    loop {
        match attempt().await {
            Err(error) if may_pass(&error) && started.elapsed() < PATIENCE => {
                backoff.pause_after(&error).await
            }
            result => return result,
        }
    }
}
