use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::{Mutex, RwLock};
use sea_streamer_types::{
    Error, ErrorKind, Result, StreamName, StreamUrl,
    internal::{Outage, Threads, await_server},
};

use crate::{
    Schema, SchemaCodec, SchemaError,
    cache::Cache,
    client::{Client, Entry},
    compiled::Compiled,
    frame::SchemaId,
    options::{Options, Overrides},
};

/// So long a refusal is repeated without asking again, or each bad message would cost a request.
const REFUSAL_LASTS: Duration = Duration::from_secs(2);
/// The same for an outage, or all calls that wait in line would each wait out the time limit.
const OUTAGE_LASTS: Duration = Duration::from_millis(200);
/// Apicurio refuses some of those who register at one moment, so they come back at different ones.
const PAUSES_BEFORE_REGISTERING: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .with_max_times(9);
const LATEST_LASTS: Duration = Duration::from_secs(60);

/// A connection to a Schema Registry, with a cache of its schemas. Cheap to clone.
///
/// # Cancel safety
/// Every method may be cancelled. A cancelled registration may still take effect.
#[derive(Clone)]
pub struct SchemaRegistry {
    shared: Arc<Shared>,
    /// One request at a time, so that many callers who miss the same schema fetch it once.
    thread: Arc<Threads>,
}

struct Shared {
    client: Client,
    cache: RwLock<Cache<Key, Result<Arc<Known>>>>,
    outage: Mutex<Option<(Instant, Error)>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Id(SchemaId),
    /// By the hash of a codec's settings: its own schema, and what it writes to a stream with.
    Own(u128),
    Writing(u128, StreamName),
}

pub(crate) struct Known {
    pub(crate) schema: Compiled,
    /// For writing: the bytes that name it, the record, and whether it is its subject's latest, which may change.
    pub(crate) frame: Vec<u8>,
    pub(crate) message: Option<String>,
    pub(crate) is_latest: bool,
}

impl From<Compiled> for Known {
    fn from(schema: Compiled) -> Self {
        Self { schema, frame: Vec::new(), message: None, is_latest: false }
    }
}

impl SchemaRegistry {
    /// Connects to a URL like `https://user:password@registry.example/prefix?tls_ca=ca.pem`.
    ///
    /// # Errors
    /// A bad URL, no registry there within `timeout`, or refused credentials.
    pub async fn connect(url: &str) -> Result<Self> {
        let (url, thread) = (url.parse::<StreamUrl>()?, Threads::new("sea-streamer-registry", 1)?);
        let client = thread.run(move || Client::connect(Options::of(&url)?)).await?;
        let shared = Shared { client, cache: RwLock::new(Cache::new()), outage: Mutex::default() };
        Ok(Self { shared: shared.into(), thread: thread.into() })
    }

    /// A codec for values. It reads each with the schema that it was written with, and writes with the latest
    /// of its stream's subject, unless it is [given its own](SchemaCodec::schema).
    pub fn codec(&self) -> SchemaCodec {
        SchemaCodec::new(self.clone())
    }

    /// Adds a schema to a subject, unless that has it, and returns its version there: for others to
    /// [refer](Schema::reference) to.
    ///
    /// # Errors
    /// A [`SchemaError`], or the registry is down.
    pub async fn register(&self, subject: &str, schema: &Schema) -> Result<u32> {
        let (shared, subject, schema) = (self.shared.clone(), subject.to_owned(), schema.clone());
        let register = move || {
            let client = &shared.client;
            let compiled = Compiled::new(client, &schema)?;
            let entry = find_or_register(client, &subject, &schema, &compiled, true)?;
            let again = || {
                find_or_register(client, &subject, &schema, &compiled, false)?
                    .version
                    .ok_or_else(|| client.garbled())
            };
            entry.version.map_or_else(again, Ok)
        };
        self.thread.run(register).await
    }

    pub(crate) fn overrides(&self) -> Overrides {
        self.shared.client.options.overrides
    }

    /// From the cache, or else by what `plan` returns.
    #[inline]
    pub(crate) async fn get<F>(&self, key: Key, plan: impl FnOnce() -> F) -> Result<Arc<Known>>
    where
        F: FnOnce(&Client) -> Result<Known> + Send + 'static,
    {
        if let Some(found) = self.shared.cache.read().fresh(&key) {
            return found.clone();
        }
        let (shared, fetch) = (self.shared.clone(), plan());
        Box::pin(await_server(self.thread.run(move || shared.fetch(key, fetch)))).await
    }
}

impl Shared {
    fn fetch(&self, key: Key, fetch: impl FnOnce(&Client) -> Result<Known>) -> Result<Arc<Known>> {
        if let Some(found) = self.cache.read().fresh(&key) {
            return found.clone();
        }
        let outage = self.outage.lock().clone().filter(|(at, _)| at.elapsed() < OUTAGE_LASTS);
        let fetched = outage.map_or_else(|| self.ask(fetch), |(_, error)| Err(error));
        let stale = self.cache.read().even_if_stale(&key).and_then(|it| it.clone().ok());
        let (found, lasts) = match (fetched, stale) {
            (Err(error), Some(stale)) if error.is_retryable() => {
                tracing::warn!("the latest schema that is known is written with for now: {error}");
                (Ok(stale), Some(LATEST_LASTS))
            }
            (Err(error), None) if error.is_retryable() => return Err(error),
            (Err(error), _) => (Err(error), Some(REFUSAL_LASTS)),
            (Ok(known), _) => (Ok(known.clone()), known.is_latest.then_some(LATEST_LASTS)),
        };
        let bytes = found.as_ref().map_or(0, |known| known.schema.bytes);
        self.cache.write().put(
            key,
            found.clone(),
            bytes,
            lasts.map(|lasts| Instant::now() + lasts),
        );
        found
    }

    fn ask(&self, fetch: impl FnOnce(&Client) -> Result<Known>) -> Result<Arc<Known>> {
        let fetched = fetch(&self.client).map(Arc::new);
        let error = fetched.as_ref().err().filter(|error| Outage::is_behind(*error));
        *self.outage.lock() = error.map(|error| (Instant::now(), error.clone()));
        fetched
    }
}

/// Looking first spares a user who may only read, and a subject whose rules the schema no longer meets.
pub(crate) fn find_or_register(
    client: &Client,
    subject: &str,
    schema: &Schema,
    compiled: &Compiled,
    may_register: bool,
) -> Result<Entry> {
    let is_missing = |error: &Error| error.cause_as() == Some(&SchemaError::UnknownSubject);
    let binary = compiled.binary_form().map(|text| Schema { text, ..schema.clone() });
    let look_up = |form| client.look_up(subject, form);
    let mut pauses = PAUSES_BEFORE_REGISTERING.build();
    loop {
        let found = match (look_up(schema), &binary) {
            (Err(error), Some(binary)) if !error.is_retryable() => look_up(binary),
            (found, _) => found,
        };
        if !(may_register && found.as_ref().is_err_and(is_missing)) {
            return found;
        }
        match client.register(subject, binary.as_ref().unwrap_or(schema)) {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                std::thread::sleep(pauses.next().ok_or(error)?)
            }
            registered => return registered,
        }
    }
}

impl fmt::Debug for SchemaRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SchemaRegistry").field(&self.shared.client.options.base.as_str()).finish()
    }
}
