use sea_streamer_types::{
    ErrorKind, Result, ShardId, StreamName, StreamOptions,
    backend::{Admin, Cursor, async_trait},
};

use crate::{
    Sqlite,
    connection::Connection,
    database::Sql,
    log::{self, Shard},
};

const GROUP_TABLES: [&str; 3] = ["positions", "leases", "claims"];

impl Sqlite {
    async fn names<T: From<String>>(&self, sql: &'static str) -> Result<Vec<T>> {
        let rows = self.database.read(move |db| db.all::<(String,)>(sql, [])).await?;
        Ok(rows.into_iter().map(|(name,)| name.into()).collect())
    }
}

#[async_trait]
impl Admin for Sqlite {
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        let (name, options) = (stream.clone(), options.clone());
        match self.database.write(move |db| log::create(db, &name, &options)).await? {
            true => Ok(()),
            false => Err(self
                .address
                .error(ErrorKind::AlreadyExists, "the stream exists already")
                .with_stream(stream)),
        }
    }

    async fn alter_stream(
        &self,
        stream: &StreamName,
        _: &StreamOptions,
        new: &StreamOptions,
    ) -> Result<()> {
        let (name, new) = (stream.clone(), new.clone());
        self.database.update(move |db| log::alter(db, &name, &new)).await
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        self.names("SELECT name FROM streams").await
    }

    async fn stream_options(&self, stream: &StreamName) -> Result<StreamOptions> {
        let name = stream.clone();
        Ok(self.database.read(move |db| log::options(db, &name)).await?.unwrap_or_default())
    }

    async fn trim(&self, before: &[(ShardId, Cursor)]) -> Result<()> {
        let trim = |db: &Connection, mut shard: Shard, before: &Cursor| {
            shard.trim(db, log::number(before.next))?;
            shard.save(db)
        };
        self.update_each(before.to_vec(), trim).await.map(drop)
    }

    async fn delete_stream(&self, stream: &StreamName, _: u32) -> Result<()> {
        let name = stream.to_string();
        let delete = move |db: &Connection| {
            for (id,) in db.all::<(i64,)>("SELECT id FROM shards WHERE stream = ?", [&name])? {
                db.run("DELETE FROM log WHERE id >= ?1 << 40 AND id < (?1 + 1) << 40", [id])?;
                for table in GROUP_TABLES.iter().chain(&["times", "arrivals", "keys"]) {
                    db.run(&format!("DELETE FROM {table} WHERE shard_id = ?"), [id])?;
                }
            }
            db.run("DELETE FROM shards WHERE stream = ?", [&name])?;
            db.run("DELETE FROM streams WHERE name = ?", [&name])
        };
        self.database.update(delete).await.map(drop)
    }

    async fn list_groups(&self) -> Result<Vec<String>> {
        self.names("SELECT DISTINCT group_name FROM positions").await
    }

    async fn delete_group(&self, group: &str, _: &[ShardId]) -> Result<()> {
        let group = group.to_owned();
        let delete = move |db: &Connection| {
            let mut tables = GROUP_TABLES.iter().chain(&["members"]);
            tables.try_for_each(|table| {
                db.run(&format!("DELETE FROM {table} WHERE group_name = ?"), [&group]).map(drop)
            })
        };
        self.database.update(delete).await
    }
}
