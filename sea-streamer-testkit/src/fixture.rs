use std::{
    ops::{Deref, Range},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use sea_streamer_types::{
    Consumer, ConsumerOptions, Message, Producer, ProducerOptions, Receipt, Record, StreamOptions,
    Streamer, Timestamp, Until,
};

use crate::logs::Log;

/// How long a test waits for something that should happen. It bounds a failure, and times nothing.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A streamer, with shorthands that panic on failure.
#[derive(Debug)]
pub struct Fixture {
    streamer: Box<dyn Streamer>,
    log: Log,
}

/// Runs one test on a runtime of its own.
pub fn run<S: Streamer + 'static>(
    connect: impl Future<Output = S>,
    test: impl AsyncFnOnce(&Fixture),
) {
    let log = Log::default();
    log.capture_this_thread();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .expect("a runtime");
    log.capture_runtime(runtime.handle());
    runtime.block_on(async {
        let fixture = Fixture { streamer: Box::new(connect.await), log };
        tokio::time::timeout(5 * PATIENCE, test(&fixture)).await.expect("the test hangs");
    });
}

/// A name that no other test, in this run or an earlier one, has used.
pub fn unique_name(prefix: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (now, count) = (Timestamp::now().as_millis(), COUNT.fetch_add(1, Ordering::Relaxed));
    format!("{prefix}-{now:x}-{:x}-{count}", std::process::id())
}

/// Awaits `future`, and panics if it takes longer than [`PATIENCE`].
#[track_caller]
pub fn soon<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let result = tokio::time::timeout(PATIENCE, future).await;
        result.unwrap_or_else(|_| panic!("waited too long at {caller}"))
    }
}

/// Waits until `condition` holds, and panics if that takes longer than [`PATIENCE`].
#[track_caller]
pub fn eventually(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
}

impl Deref for Fixture {
    type Target = dyn Streamer;

    fn deref(&self) -> &Self::Target {
        &*self.streamer
    }
}

impl Fixture {
    /// Creates a stream with a fresh name.
    pub async fn new_stream(&self, shards: u32) -> String {
        let stream = unique_name("stream");
        self.create_stream(&stream, StreamOptions::new().shards(shards)).await.expect("create");
        stream
    }

    /// A producer with the default options.
    pub async fn writer(&self, stream: &str) -> Producer {
        self.producer(stream, ProducerOptions::new()).await.expect("a producer")
    }

    /// A consumer of one stream.
    pub async fn reader(&self, stream: &str, options: ConsumerOptions) -> Consumer {
        self.consumer(&[stream], options).await.expect("a consumer")
    }

    /// Sends records and waits for their receipts.
    pub async fn send(
        &self,
        stream: &str,
        records: impl IntoIterator<Item: Into<Record>>,
    ) -> Vec<Receipt> {
        let producer = self.writer(stream).await;
        let mut deliveries = Vec::new();
        for record in records {
            deliveries.push(producer.send(record).await.expect("send"));
        }
        producer.close().await.expect("close");
        futures::future::try_join_all(deliveries).await.expect("receipts")
    }

    /// Sends each number as text.
    pub async fn send_numbers(&self, stream: &str, numbers: Range<u32>) -> Vec<Receipt> {
        self.send(stream, numbers.map(|number| number.to_string())).await
    }

    /// What a consumer with these options gets up to the end, without acknowledging it.
    pub async fn read_to_end(&self, stream: &str, options: ConsumerOptions) -> Vec<Message> {
        let mut consumer = self.reader(stream, options.until(Until::End)).await;
        let messages = drain(&mut consumer).await;
        consumer.close().await.expect("close");
        messages
    }

    /// What has been logged on this test's threads.
    pub fn log(&self) -> String {
        self.log.text()
    }

    /// What the threads of client libraries have logged, for any test.
    pub fn log_of_clients(&self) -> String {
        crate::logs::ELSEWHERE.lock().clone()
    }

    /// Waits until the log has `words`.
    #[track_caller]
    pub fn logs(&self, words: &str) -> impl Future<Output = ()> {
        eventually(async move || self.log().contains(words))
    }
}

#[track_caller]
pub(crate) fn take(consumer: &mut Consumer, count: usize) -> impl Future<Output = Vec<Message>> {
    soon(async move {
        let mut messages = Vec::new();
        while messages.len() < count {
            let batch = consumer.next_batch(count - messages.len(), Duration::ZERO).await;
            messages.extend(batch.expect("receive").expect("more messages"));
        }
        messages
    })
}

#[track_caller]
pub(crate) fn drain(consumer: &mut Consumer) -> impl Future<Output = Vec<Message>> {
    soon(async move {
        let mut messages = Vec::new();
        while let Some(message) = consumer.next().await.expect("receive") {
            messages.push(message);
        }
        messages
    })
}

/// Absence can only be shown by waiting. A slow machine makes this check weaker, never flaky.
pub(crate) async fn assert_silent(consumer: &mut Consumer, wait: Duration) {
    let received = tokio::time::timeout(wait, consumer.next()).await;
    assert!(received.is_err(), "expected nothing, got {received:?}");
}

pub(crate) fn numbers(messages: &[Message]) -> Vec<u32> {
    messages
        .iter()
        .map(|message| message.text().expect("text").parse().expect("a number"))
        .collect()
}

pub(crate) fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort_unstable();
    numbers
}

pub(crate) fn range(range: Range<u32>) -> Vec<u32> {
    range.collect()
}
