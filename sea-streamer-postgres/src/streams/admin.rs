use std::time::Duration;

use sea_streamer_sql::extent::number;
use sea_streamer_types::{
    ErrorKind, Result, ShardId, StreamName, StreamOptions,
    backend::{Admin, Cursor, async_trait},
};

use super::{Streams, append::notify, outbox};
use crate::{
    connection::Columns,
    database::Database,
    groups::{millis, named_shards, names},
};

fn limits(options: &StreamOptions) -> [Option<i64>; 3] {
    let [bytes, messages] =
        [options.max_bytes, options.max_messages].map(|it| it.map(|it| it as i64));
    [options.max_age.map(millis), bytes, messages]
}

/// Returns false if the stream exists.
pub(super) async fn create(
    database: &Database,
    stream: &str,
    options: &StreamOptions,
) -> Result<bool> {
    let (shards, [age, bytes, messages]) = (options.shards.unwrap_or(1) as i32, limits(options));
    let sql = "SELECT sea_streamer.create_stream($1, $2, $3, $4, $5, $6)";
    Ok(database.value(sql, &[&stream, &shards, &age, &bytes, &messages, &options.compact]).await?
        == Some(true))
}

#[async_trait]
impl Admin for Streams {
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        self.0.install().await?;
        match create(&self.0, stream, options).await? {
            true => Ok(()),
            false => {
                Err(self.0.address().error(ErrorKind::AlreadyExists, "the stream exists already"))
            }
        }
    }

    async fn alter_stream(
        &self,
        stream: &StreamName,
        _: &StreamOptions,
        new: &StreamOptions,
    ) -> Result<()> {
        outbox::drain_all(&self.0, &[stream.to_string()]).await?;
        let sql = "WITH altered AS (
                       UPDATE sea_streamer.streams SET shards = greatest(shards, $2), max_age_ms = $3, max_bytes = $4, max_messages = $5
                       WHERE name = $1 RETURNING name, shards)
                   INSERT INTO sea_streamer.shards (stream, shard) SELECT name, generate_series(0, shards - 1) FROM altered
                   ON CONFLICT DO NOTHING";
        let (shards, [age, bytes, messages]) = (new.shards.unwrap_or(1) as i32, limits(new));
        self.0.query(sql, &[&stream.as_str(), &shards, &age, &bytes, &messages]).await.map(drop)
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        self.0.install().await?;
        let sql =
            "SELECT name FROM sea_streamer.streams UNION SELECT stream FROM sea_streamer.outbox";
        Ok(self.groups().own(self.0.column(sql, &[]).await?))
    }

    async fn stream_options(&self, stream: &StreamName) -> Result<StreamOptions> {
        let sql = "SELECT max_age_ms, max_bytes, max_messages, compact FROM sea_streamer.streams WHERE name = $1";
        let mut options = StreamOptions::new();
        if let Some(row) = self.0.query(sql, &[&stream.as_str()]).await?.first() {
            let limit = |column| row.at::<Option<i64>>(column).map(|it| it.map(i64::unsigned_abs));
            options.max_age = limit(0)?.map(Duration::from_millis);
            (options.max_bytes, options.max_messages, options.compact) =
                (limit(1)?, limit(2)?, row.at(3)?);
        }
        Ok(options)
    }

    async fn trim(&self, before: &[(ShardId, Cursor)]) -> Result<()> {
        let sql = concat!(
            "SELECT sea_streamer.trim_shard(s.id, ($3::int8[])[place]) FROM",
            named_shards!(),
            "WHERE s.id IS NOT NULL ORDER BY s.stream COLLATE \"C\", s.shard"
        );
        let (streams, indexes) = names("", before.iter().map(|(shard, _)| shard));
        let sequences = Vec::from_iter(before.iter().map(|(_, at)| number(at.next)));
        // A topology trims a little, and often.
        match self.0.query(sql, &[&streams, &indexes, &sequences]).await {
            Err(error) if error.is_retryable() => self
                .0
                .connect_for_long()
                .await?
                .query(sql, &[&streams, &indexes, &sequences])
                .await
                .map(drop),
            trimmed => trimmed.map(drop),
        }
    }

    async fn delete_stream(&self, stream: &StreamName, _: u32) -> Result<()> {
        outbox::drain_all(&self.0, &[stream.to_string()]).await?;
        let connection = self.0.connect_for_long().await?;
        connection.query("SELECT sea_streamer.delete_stream($1)", &[&stream.as_str()]).await?;
        notify(&connection, &[stream.as_str()]).await;
        Ok(())
    }

    async fn list_groups(&self) -> Result<Vec<String>> {
        self.groups().list().await
    }

    async fn delete_group(&self, group: &str, _: &[ShardId]) -> Result<()> {
        self.groups().delete(group).await
    }
}
