//! Tells when a fetching client may have gone over to another log, so that checks are needed only then.
//!
//! librdkafka follows a recreated topic or a restored broker from the same offset, without an event.
//! But it cannot learn a topic's new ID without metadata, nor reach a restarted broker without a
//! handshake, and its debug log notes both before any message that follows them. A steady client notes
//! neither. Only the log's facilities are used here, not its text.
//!
//! Asking the cluster after each fetch would add a round trip to every message's latency, and
//! rdkafka gives no way to install librdkafka's interceptors.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext, bindings as sys,
    config::RDKafkaLogLevel as Level,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use tokio::task::JoinHandle;

use crate::{client::Fetcher, config::log_also, ffi::lossy, queue::Queue, statistics::Latest};

/// A client that lacks a partition's leader asks for metadata about once a second.
const CALM_AFTER: Duration = Duration::from_secs(3);

/// What the client has done since it was last asked.
#[derive(Default)]
pub(crate) struct Signs {
    pub(crate) has_metadata: bool,
    pub(crate) has_connected: bool,
}

pub(crate) struct Lookout {
    log: Arc<Log>,
    /// Keeps the log short while nobody reads.
    draining: JoinHandle<()>,
}

struct Log {
    queue: Queue,
    /// Whether the user has asked for debug lines too.
    is_verbose: bool,
    statistics: Option<Latest>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    signs: Signs,
    /// The first and the last of the latest run of requests for metadata.
    asking: Option<(Instant, Instant)>,
    /// The client's own errors, each once, if they come here with its statistics.
    errors: Vec<KafkaError>,
}

enum Event {
    Line(Level, String, String),
    Statistics(String),
    Error(Code, String),
    Other,
}

impl Lookout {
    /// Turns on the parts of the log that are watched.
    pub(crate) fn prepare(settings: &mut ClientConfig) {
        log_also(settings, "metadata,feature");
    }

    /// Takes over the log of a client that was [prepared](Self::prepare) and has no partitions yet.
    ///
    /// With `statistics`, it takes the client's main queue too. That is otherwise emptied only while
    /// messages are wanted, so the reports would go stale and pile up.
    pub(crate) fn new(fetcher: Arc<Fetcher>, statistics: Option<Latest>) -> Self {
        let is_verbose = fetcher.config.properties.contains_key("debug");
        let queue = Queue::new(fetcher, Arc::default());
        // SAFETY: both are alive, and the log is moved back before the queue is destroyed.
        unsafe { sys::rd_kafka_set_log_queue(queue.native_client(), queue.native()) };
        if statistics.is_some() {
            // SAFETY: both are alive, the main queue counts its reference to ours, and its handle is
            // destroyed after use.
            unsafe {
                let main = sys::rd_kafka_queue_get_main(queue.native_client());
                sys::rd_kafka_queue_forward(main, queue.native());
                sys::rd_kafka_queue_destroy(main);
            }
        }
        let log = Arc::new(Log { queue, is_verbose, statistics, notes: Mutex::default() });
        let drained = log.clone();
        let draining = tokio::spawn(async move {
            loop {
                drained.drain(&mut drained.notes.lock());
                drained.queue.fetcher.queue_nonempty.notify_one();
                drained.queue.filled.notified().await;
            }
        });
        Self { log, draining }
    }

    /// Covers all that the client did before it fetched any message that has been taken from it.
    pub(crate) fn take_signs(&self) -> Signs {
        let mut notes = self.log.notes.lock();
        self.log.drain(&mut notes);
        std::mem::take(&mut notes.signs)
    }

    /// The errors that the client's poll would have returned.
    pub(crate) fn take_errors(&self) -> Vec<KafkaError> {
        std::mem::take(&mut self.log.notes.lock().errors)
    }

    /// For how long the client has been asking for metadata over and over.
    pub(crate) fn restless_for(&self) -> Duration {
        let asking = self.log.notes.lock().asking;
        asking.map_or(Duration::ZERO, |(first, last)| last - first)
    }
}

impl Log {
    fn drain(&self, notes: &mut Notes) {
        while let Some(event) = self.next_event() {
            match event {
                Event::Line(level, facility, text) => {
                    self.note_line(notes, level, &facility, &text)
                }
                Event::Statistics(json) => {
                    self.statistics.iter().for_each(|latest| latest.set(json.clone()))
                }
                Event::Error(code, reason) => {
                    self.queue.fetcher.client.context().error(KafkaError::Global(code), &reason);
                    let error = KafkaError::MessageConsumption(code);
                    if !notes.errors.contains(&error) {
                        notes.errors.push(error);
                    }
                }
                Event::Other => {}
            }
        }
    }

    fn note_line(&self, notes: &mut Notes, level: Level, facility: &str, text: &str) {
        match facility {
            "METADATA" => {
                let run = notes.asking.filter(|(_, last)| last.elapsed() < CALM_AFTER);
                let now = Instant::now();
                notes.asking = Some((run.map_or(now, |(first, _)| first), now));
                notes.signs.has_metadata = true;
            }
            "APIVERSION" => notes.signs.has_connected = true,
            _ => {}
        }
        if self.is_verbose || !matches!(level, Level::Debug) {
            self.queue.fetcher.client.context().log(level, facility, text.trim());
        }
    }

    fn next_event(&self) -> Option<Event> {
        // SAFETY: the queue is alive. The event owns its strings, which are copied before it is destroyed,
        // and each accessor is used on its own type of event.
        unsafe {
            let native = sys::rd_kafka_queue_poll(self.queue.native(), 0);
            if native.is_null() {
                return None;
            }
            let event = match sys::rd_kafka_event_type(native) {
                sys::RD_KAFKA_EVENT_LOG => {
                    let (mut facility, mut text, mut level) = (ptr::null(), ptr::null(), 7);
                    sys::rd_kafka_event_log(native, &mut facility, &mut text, &mut level);
                    let level =
                        if level <= Level::Warning as i32 { Level::Warning } else { Level::Debug };
                    Event::Line(level, lossy(facility), lossy(text))
                }
                sys::RD_KAFKA_EVENT_STATS => {
                    Event::Statistics(lossy(sys::rd_kafka_event_stats(native)))
                }
                sys::RD_KAFKA_EVENT_ERROR => Event::Error(
                    sys::rd_kafka_event_error(native).into(),
                    lossy(sys::rd_kafka_event_error_string(native)),
                ),
                _ => Event::Other,
            };
            sys::rd_kafka_event_destroy(native);
            Some(event)
        }
    }
}

impl Drop for Lookout {
    fn drop(&mut self) {
        self.draining.abort();
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        // SAFETY: the client is alive, and null means its main queue.
        unsafe { sys::rd_kafka_set_log_queue(self.queue.native_client(), ptr::null_mut()) };
    }
}
