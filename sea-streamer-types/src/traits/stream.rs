//! A [`Stream`] as a [`Consumer`].

use std::convert::Infallible;

use async_trait::async_trait;
use futures::{FutureExt, Stream, StreamExt, stream::BoxStream};
use tokio::sync::Mutex;

use super::{Consumer, into_error};
use crate::{BoxError, Error, ErrorKind, Message, Record, Result, ShardId, Timestamp};

const BATCH_BYTES: usize = 1 << 20;

/// A consumer of a stream's items: text, bytes, records or messages. They are numbered from 0, in
/// one shard of a stream called `name`.
///
/// A [`Stream`] cannot give an item again, so acknowledging has no effect.
pub fn from_stream<S, R>(name: &str, stream: S) -> impl Consumer<Message = Message> + use<S, R>
where
    S: Stream<Item = R> + Send + 'static,
    R: Into<Record> + 'static,
{
    from_try_stream(name, stream.map(Ok::<_, Infallible>))
}

/// [`from_stream`] for items that may be errors, each of which is returned in its turn.
pub fn from_try_stream<S, R, E>(
    name: &str,
    stream: S,
) -> impl Consumer<Message = Message> + use<S, R, E>
where
    S: Stream<Item = Result<R, E>> + Send + 'static,
    R: Into<Record>,
    E: Into<BoxError>,
{
    let (shard, mut next) = (ShardId::new(name, 0), 0);
    let messages = stream.map(move |item| match item {
        Ok(record) => {
            next += 1;
            Ok(Message::unstamped(
                shard.clone(),
                (next - 1).into(),
                Timestamp::now(),
                record.into(),
            ))
        }
        Err(cause) => Err(into_error(cause, ErrorKind::Backend, "the source failed")),
    });
    FromStream(Mutex::new((messages.fuse().boxed(), None)))
}

/// The stream, and an error that waits behind the last batch.
struct FromStream(Mutex<(BoxStream<'static, Result<Message>>, Option<Error>)>);

#[async_trait]
impl Consumer for FromStream {
    type Message = Message;

    async fn receive(&self, max: usize) -> Result<Option<Vec<Message>>> {
        let (stream, waiting) = &mut *self.0.lock().await;
        waiting.take().map_or(Ok(()), Err)?;
        let Some(first) = stream.next().await.transpose()? else { return Ok(None) };
        let (mut bytes, mut batch) = (first.size(), vec![first]);
        while batch.len() < max && bytes < BATCH_BYTES && waiting.is_none() {
            match stream.next().now_or_never().flatten() {
                Some(Ok(message)) => {
                    bytes += message.size();
                    batch.push(message);
                }
                Some(Err(error)) => *waiting = Some(error),
                None => break,
            }
        }
        Ok(Some(batch))
    }

    fn ack(&self, _: &Message) {}
}
