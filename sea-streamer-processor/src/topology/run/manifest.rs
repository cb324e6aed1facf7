//! What an application's state was written by. It is the one row of the task `topology`, as JSON.

use std::collections::BTreeMap;

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{ErrorKind, Result, Streamer, Task, TaskOptions};
use serde::{Deserialize, Serialize};

use super::restore::from_json;
use crate::tables::clear_tables;

pub(super) const NAME: &str = "topology";

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) version: u32,
    /// Each store and each stream that is read, and how its rows or positions are laid out.
    pub(super) parts: BTreeMap<String, String>,
    pub(super) tasks: Vec<String>,
    pub(super) repartitions: Vec<String>,
    pub(super) is_being_reset: bool,
}

impl Manifest {
    pub(super) async fn read(task: &mut Task) -> Result<Option<Self>> {
        task.table().await?.get(NAME.as_bytes()).map(|row| from_json(row)).transpose()
    }

    pub(super) async fn write(&self, task: &mut Task) -> Result<()> {
        let mut transaction = task.begin();
        transaction.put(NAME, serde_json::json!(self).to_string())?;
        transaction.commit().await.map(drop)
    }
}

/// Whether a topology has run under this name with its state on `server`.
pub(crate) async fn has_state(
    server: &SeaStreamer,
    application: &str,
    options: &TaskOptions,
) -> Result<bool> {
    let mut task = server.open_task(application, NAME, options.clone()).await?;
    Ok(Manifest::read(&mut task).await?.is_some())
}

/// Deletes an application's state and repartitioning streams. Returns whether it had any.
pub(crate) async fn reset(
    server: &SeaStreamer,
    application: &str,
    options: &TaskOptions,
) -> Result<bool> {
    let mut task = server.open_task(application, NAME, options.clone()).await?;
    let Some(mut manifest) = Manifest::read(&mut task).await? else { return Ok(false) };
    manifest.is_being_reset = true;
    manifest.write(&mut task).await?;
    clear_tables(server, application, manifest.tasks, options).await?;
    for stream in &manifest.repartitions {
        match server.delete_stream(stream).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    let mut transaction = task.begin();
    transaction.delete(NAME)?;
    transaction.commit().await.map(|_| true)
}
