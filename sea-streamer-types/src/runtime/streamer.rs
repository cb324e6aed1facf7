use std::{fmt::Debug, sync::Arc};

use async_trait::async_trait;

use crate::StreamChanges;
use crate::{
    Capabilities, Consumer, ConsumerOptions, Error, GroupInfo, Position, Producer, ProducerOptions,
    Result, StreamInfo, StreamName, StreamOptions, Task, TaskOptions, backend::Backend,
    runtime::admin, runtime::task::Session,
};

/// A connection to one server: it makes producers and consumers, and administers streams and
/// groups. Options in its URL override those given in code.
///
/// # Errors
/// Every method can fail with [`Unsupported`](crate::ErrorKind::Unsupported) where the backend
/// lacks the [capability](Self::capabilities), with [`Config`](crate::ErrorKind::Config) for a bad
/// name or option, and with the server's own errors.
///
/// # Cancel safety
/// Every method may be cancelled. A cancelled change may still take effect.
#[async_trait]
pub trait Streamer: Debug + Send + Sync {
    /// The backend underneath. Everything else is built on it.
    fn backend(&self) -> Arc<dyn Backend>;

    /// What the backend can do.
    fn capabilities(&self) -> Capabilities {
        self.backend().capabilities()
    }

    /// The server, as a URL without credentials or options.
    fn server(&self) -> String {
        self.backend().address().server().to_owned()
    }

    /// The streams that the URL names. [`url_consumer`](Self::url_consumer) subscribes to them.
    ///
    /// # Errors
    /// It names none.
    fn url_streams(&self) -> Result<Vec<StreamName>> {
        self.backend().address().required_streams().map(<[_]>::to_vec)
    }

    /// The one stream that the URL names.
    ///
    /// # Errors
    /// It names none, or several.
    fn url_stream(&self) -> Result<StreamName> {
        <[StreamName; 1]>::try_from(self.url_streams()?).map(|[stream]| stream).map_err(|streams| {
            Error::config(format!(
                "the URL names {} streams where one is needed; in a name, write a comma as %2C",
                streams.len()
            ))
        })
    }

    /// A producer anchored to `stream`, which is created at the first send if it does not exist.
    async fn producer(&self, stream: &str, options: ProducerOptions) -> Result<Producer> {
        Producer::open(self.backend(), Some(stream.into()), options).await
    }

    /// A producer for records that each [name their stream](crate::Record::with_stream).
    async fn unanchored_producer(&self, options: ProducerOptions) -> Result<Producer> {
        Producer::open(self.backend(), None, options).await
    }

    /// Subscribes to `streams`. Once this returns, no later message is missed.
    ///
    /// A stream that does not exist is waited for, with a warning.
    ///
    /// # Errors
    /// Also [`NotFound`](crate::ErrorKind::NotFound) if a stream does not exist and the consumer
    /// has an `until` that has come.
    async fn consumer(&self, streams: &[&str], options: ConsumerOptions) -> Result<Consumer> {
        let streams = streams.iter().map(|&stream| stream.into()).collect();
        Consumer::open(self.backend(), streams, options).await
    }

    /// A [`producer`](Self::producer) for the stream that the URL names.
    async fn url_producer(&self, options: ProducerOptions) -> Result<Producer> {
        Producer::open(self.backend(), Some(self.url_stream()?), options).await
    }

    /// A [`consumer`](Self::consumer) of the streams that the URL names, or that its `match=` does.
    async fn url_consumer(&self, options: ConsumerOptions) -> Result<Consumer> {
        let backend = self.backend();
        let streams = match options.has_pattern(backend.address().url()) {
            true => backend.address().streams().to_vec(),
            false => self.url_streams()?,
        };
        Consumer::open(backend, streams, options).await
    }

    /// Takes over a task of an application, to read its table and make transactions. Whoever held
    /// it before can commit nothing from now on.
    async fn open_task(&self, application: &str, task: &str, options: TaskOptions) -> Result<Task> {
        Session::new(self.backend(), application, options).open_task(task).await
    }

    /// Creates a stream.
    ///
    /// # Errors
    /// Also [`AlreadyExists`](crate::ErrorKind::AlreadyExists).
    async fn create_stream(&self, stream: &str, options: StreamOptions) -> Result<()> {
        admin::create_stream(&*self.backend(), &stream.into(), options).await
    }

    /// The names of all streams, or of those that the URL's `match=` does, in order.
    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        let backend = self.backend();
        admin::list_streams(&*backend, admin::url_pattern(&*backend)?.as_ref()).await
    }

    /// Gives a stream more shards, or other limits. Messages stay in their shards, so with more shards
    /// most keys move. Producers follow within 5 seconds.
    async fn alter_stream(&self, stream: &str, changes: StreamChanges) -> Result<()> {
        admin::alter_stream(&*self.backend(), &stream.into(), changes).await
    }

    /// A stream's options and the extent of each shard.
    async fn describe_stream(&self, stream: &str) -> Result<StreamInfo> {
        admin::describe_stream(&*self.backend(), stream.into()).await
    }

    /// Removes the messages before `position` from every shard, read or not; or from those that the
    /// URL's `assign=` names.
    async fn trim_stream(&self, stream: &str, position: Position) -> Result<()> {
        admin::trim_stream(&*self.backend(), stream.into(), position).await
    }

    /// Deletes a stream, and every group's positions in it.
    async fn delete_stream(&self, stream: &str) -> Result<()> {
        admin::delete_stream(&*self.backend(), stream.into()).await
    }

    /// The names of all groups, in order.
    async fn list_groups(&self) -> Result<Vec<String>> {
        let mut groups = admin::of(&*self.backend())?.list_groups().await?;
        groups.sort();
        groups.dedup();
        Ok(groups)
    }

    /// A group's members, positions and lag: in the URL's streams, or in all if it names none.
    async fn describe_group(&self, group: &str) -> Result<GroupInfo> {
        admin::describe_group(&*self.backend(), group).await
    }

    /// Moves a group in `streams`; if that is empty, wherever it has a position. With `assign=` in
    /// the URL, it moves only in those shards.
    ///
    /// # Errors
    /// Also [`GroupInUse`](crate::ErrorKind::GroupInUse) if it has live members.
    async fn reset_group(&self, group: &str, streams: &[&str], position: Position) -> Result<()> {
        let streams: Vec<StreamName> = streams.iter().map(|&stream| stream.into()).collect();
        admin::reset_group(&*self.backend(), group, &streams, position).await
    }

    /// Forgets a group and its positions in all streams.
    ///
    /// # Errors
    /// Also [`GroupInUse`](crate::ErrorKind::GroupInUse) if it has live members.
    async fn delete_group(&self, group: &str) -> Result<()> {
        admin::delete_group(&*self.backend(), group).await
    }
}
