//! Two functions as a streamer: one opens a source, and the other a sink.

use std::sync::Arc;

use sea_streamer_types::{
    ConsumerOptions, ProducerOptions, Result, StreamName, StreamUrl,
    backend::Subscription,
    traits::{Consumer, Producer, Streamer, async_trait},
};

pub(crate) struct Pair<Source, Sink> {
    pub(crate) url: StreamUrl,
    pub(crate) open: Arc<(Source, Sink)>,
}

#[async_trait]
impl<Source, Sink, C, P, OpeningC, OpeningP> Streamer for Pair<Source, Sink>
where
    Source: Fn(StreamUrl, Subscription) -> OpeningC + Send + Sync,
    Sink: Fn(StreamUrl, StreamName) -> OpeningP + Send + Sync,
    OpeningC: Future<Output = Result<C>> + Send,
    OpeningP: Future<Output = Result<P>> + Send,
    C: Consumer + 'static,
    P: Producer + 'static,
{
    type Producer = P;
    type Consumer = C;

    async fn open_producer(&self, stream: &str, _: ProducerOptions) -> Result<P> {
        (self.open.1)(self.url.clone(), stream.into()).await
    }

    async fn open_consumer(&self, streams: &[&str], options: ConsumerOptions) -> Result<C> {
        (self.open.0)(self.url.clone(), options.for_streams(streams)?).await
    }
}
