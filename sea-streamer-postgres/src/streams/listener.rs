//! A reader's own connection, which hears when its streams are written.

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sea_streamer_types::Result;
use tokio::{sync::Notify, time::timeout};

use crate::{connection::Connection, database::Database};

/// Not every write is announced, so a reader also looks: soon after a message, and then less and less often.
const FIRST_LOOK: Duration = Duration::from_millis(25);
const QUIET_LOOK: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Interest {
    streams: Mutex<HashSet<String>>,
    written: Notify,
}

pub(super) struct Listener {
    database: Arc<Database>,
    connection: Option<Arc<Connection>>,
    interest: Arc<Interest>,
    pause: Duration,
}

impl Listener {
    pub(super) fn new(database: Arc<Database>) -> Self {
        Self { database, connection: None, interest: Arc::default(), pause: FIRST_LOOK }
    }

    /// From now on, a write to one of these ends the next [`wait`](Self::wait).
    pub(super) async fn watch(&mut self, streams: &[String]) -> Result<Arc<Connection>> {
        *self.interest.streams.lock() = streams.iter().cloned().collect();
        if let Some(connection) = self.connection.as_ref().filter(|it| it.is_usable()) {
            return Ok(connection.clone());
        }
        let interest = self.interest.clone();
        let on_notice = move |stream: &str| {
            if interest.streams.lock().contains(stream) {
                interest.written.notify_one();
            }
        };
        let connection = self.database.connect(Box::new(on_notice)).await?;
        connection.run("LISTEN sea_streamer").await?;
        Ok(self.connection.insert(Arc::new(connection)).clone())
    }

    pub(super) fn found_something(&mut self) {
        self.pause = FIRST_LOOK;
    }

    pub(super) async fn wait(&mut self) {
        _ = timeout(self.pause, self.interest.written.notified()).await;
        self.pause = QUIET_LOOK.min(self.pause * 2);
    }
}
