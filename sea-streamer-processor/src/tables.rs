//! Deletes all rows of some tasks.

use futures::{StreamExt, TryStreamExt};
use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{Result, Streamer, TaskOptions, internal::Session};

use crate::checkpoint;

/// Tasks that are cleared together share their transactions.
const TASKS_AT_ONCE: usize = 32;
const ROWS_PER_COMMIT: usize = 20_000;

/// Returns whether there was anything to clear.
pub(crate) async fn clear_tables(
    server: &SeaStreamer,
    group: &str,
    tasks: Vec<String>,
    options: &TaskOptions,
) -> Result<bool> {
    let session = Session::new(server.backend(), group, options.clone());
    let clearings: Vec<_> = tasks.iter().map(|task| clear_table(&session, task)).collect();
    let cleared: Vec<_> =
        futures::stream::iter(clearings).buffer_unordered(TASKS_AT_ONCE).try_collect().await?;
    Ok(cleared.contains(&true))
}

async fn clear_table(session: &Session, name: &str) -> Result<bool> {
    let mut task = session.open_task(name).await?;
    let (mut version, mut live, mut has_cleared) = (0, std::collections::HashSet::new(), false);
    loop {
        let page = task.rows_after(version).await?;
        let is_last = page.is_empty();
        for row in page {
            row.value
                .iter()
                .filter(|_| row.key == checkpoint::KEY)
                .try_for_each(|row| checkpoint::decode(row).map(drop))?;
            _ = if row.value.is_some() { live.insert(row.key) } else { live.remove(&row.key) };
            version = row.version;
        }
        if !live.is_empty() && (is_last || live.len() >= ROWS_PER_COMMIT) {
            let mut transaction = task.begin();
            live.drain().try_for_each(|key| transaction.delete(key))?;
            has_cleared = transaction.commit().await.map(|_| true)?;
        }
        if is_last {
            return Ok(has_cleared);
        }
    }
}
