//! One streamer's connections, and our schema.

use std::{
    fmt,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sea_streamer_net::tls::client_config;
use sea_streamer_types::{
    Error, ErrorKind, Result,
    backend::{Address, off_runtime},
    internal::Distance,
};
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use tokio_postgres::{Row, types::FromSql};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{
    connection::{Columns, Connection, OnNotice, Values},
    failure,
    options::{Role, Target},
};

const SCHEMA: &str = include_str!("schema.sql");
const SCHEMA_VERSION: i32 = 1;
const POOLED: usize = 3;
/// A client that freezes inside a transaction holds up others for this long.
const LONGEST_IDLE_TRANSACTION: Duration = Duration::from_secs(10);
const LOOK_FOR_DEAD_ROWS_EVERY: usize = 8 << 20;

pub(crate) struct Database {
    pub(crate) target: Target,
    pub(crate) distance: Distance,
    tls: MakeRustlsConnect,
    idle: Mutex<Vec<Connection>>,
    slots: Semaphore,
    installed: OnceCell<()>,
    /// Since dead rows were last looked for.
    written: AtomicUsize,
    vacuuming: Arc<Semaphore>,
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.address.url().fmt(f)
    }
}

pub(crate) struct Pooled<'a> {
    database: &'a Database,
    connection: Option<Connection>,
    _slot: SemaphorePermit<'a>,
}

impl Deref for Pooled<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect("it is taken only when this is dropped")
    }
}

impl Drop for Pooled<'_> {
    fn drop(&mut self) {
        self.database.idle.lock().extend(self.connection.take().filter(Connection::is_usable));
    }
}

impl Database {
    pub(crate) async fn open(target: Target) -> Result<Arc<Self>> {
        let (options, verify) = (target.tls.clone(), target.verify);
        let tls =
            MakeRustlsConnect::new(off_runtime(move || client_config(&options, verify)).await?);
        let database = Arc::new(Self {
            target,
            distance: Distance::default(),
            tls,
            idle: Mutex::default(),
            slots: Semaphore::new(POOLED),
            installed: OnceCell::new(),
            written: 0.into(),
            vacuuming: Arc::new(Semaphore::new(1)),
        });
        let sql = "SELECT current_setting('server_version_num')::int4";
        if database.value::<i32>(sql, &[]).await? < Some(150_000) {
            return Err(database
                .address()
                .error(ErrorKind::Unsupported, "PostgreSQL must be 15 or later"));
        }
        Ok(database)
    }

    pub(crate) fn address(&self) -> &Address {
        &self.target.address
    }

    /// A connection outside the pool.
    pub(crate) async fn connect(&self, on_notice: OnNotice) -> Result<Connection> {
        let connection = Connection::open(&self.target, &self.tls, on_notice).await?;
        // A wait for a lock ends on the server first, or each retry would leave one more session waiting.
        let lock_timeout = (self.target.options.response_timeout / 2).as_millis().clamp(1, 1 << 30);
        // The user's triggers run in a table sink's sessions, and keep the planner as it is.
        let planner = match self.target.role {
            Role::Table => "",
            _ => {
                "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan;"
            }
        };
        let settings = format!(
            "SET default_transaction_isolation = 'read committed'; SET lock_timeout = {lock_timeout};
             SET idle_in_transaction_session_timeout = {}; {planner}
             SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'",
            LONGEST_IDLE_TRANSACTION.as_millis()
        );
        let asked = Instant::now();
        connection.run(&settings).await?;
        self.distance.note(asked.elapsed());
        Ok(connection)
    }

    /// A connection for work that takes as long as a table is large.
    pub(crate) async fn connect_for_long(&self) -> Result<Connection> {
        let mut connection = self.connect(Box::new(|_| ())).await?;
        connection
            .run("SET statement_timeout = 0; SET idle_in_transaction_session_timeout = '10min'")
            .await?;
        connection.patience = None;
        Ok(connection)
    }

    pub(crate) async fn pooled(&self) -> Result<Pooled<'_>> {
        let slot = self.slots.acquire().await.map_err(failure::broken)?;
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(Connection::is_usable);
        let connection = match idle {
            Some(connection) => connection,
            None => self.connect(Box::new(|_| ())).await?,
        };
        Ok(Pooled { database: self, connection: Some(connection), _slot: slot })
    }

    pub(crate) async fn query(&self, sql: &str, values: &Values<'_>) -> Result<Vec<Row>> {
        self.pooled().await?.query(sql, values).await
    }

    pub(crate) async fn value<T>(&self, sql: &str, values: &Values<'_>) -> Result<Option<T>>
    where
        T: for<'a> FromSql<'a>,
    {
        self.pooled().await?.value(sql, values).await
    }

    /// The first column of each row.
    pub(crate) async fn column<T>(&self, sql: &str, values: &Values<'_>) -> Result<Vec<T>>
    where
        T: for<'a> FromSql<'a>,
    {
        self.query(sql, values).await?.iter().map(|row| row.at(0)).collect()
    }

    /// Creates our schema unless it is there, and refuses a newer one.
    pub(crate) async fn install(&self) -> Result<()> {
        self.installed.get_or_try_init(|| self.install_once()).await.map(drop).map_err(|error| {
            if failure::code(&error) != Some(failure::NO_RIGHT) {
                return error;
            }
            error.context(format_args!(
                "cannot use the schema sea_streamer; its owner can GRANT USAGE ON SCHEMA sea_streamer and ALL ON ALL \
                 TABLES IN SCHEMA sea_streamer, or if there is none, run CREATE SCHEMA sea_streamer AUTHORIZATION {}",
                sea_streamer_sql::table::quoted(&self.target.user)
            ))
        })
    }

    async fn install_once(&self) -> Result<()> {
        let is_there = "SELECT true FROM pg_tables WHERE schemaname = 'sea_streamer' AND tablename = 'version'";
        if self.value::<bool>(is_there, &[]).await?.is_none() {
            let connection = self.connect(Box::new(|_| ())).await?;
            // Another process may be at it too.
            connection.run("SELECT pg_advisory_lock(1399153003, 0)").await?;
            if connection.value::<bool>(is_there, &[]).await?.is_none() {
                let has_schema = "SELECT true FROM pg_namespace WHERE nspname = 'sea_streamer'";
                let has_schema = connection.value::<bool>(has_schema, &[]).await?.is_some();
                let create = if has_schema { "" } else { "CREATE SCHEMA sea_streamer;" };
                connection.run(&format!("BEGIN; {create} {SCHEMA} COMMIT")).await?;
            }
        }
        match self.value("SELECT max(version) FROM sea_streamer.version", &[]).await? {
            Some(SCHEMA_VERSION) => Ok(()),
            version => {
                let version = version.unwrap_or(0);
                let message = format!(
                    "the schema sea_streamer has the version {version}; upgrade this program"
                );
                Err(self.address().error(ErrorKind::Unsupported, message))
            }
        }
    }

    /// Applies autovacuum's rule without its minute of rest, in which a busy stream with a limit would leave
    /// many times its size behind.
    pub(crate) fn note_written(self: &Arc<Self>, bytes: usize) {
        if self.written.fetch_add(bytes, Ordering::Relaxed) + bytes < LOOK_FOR_DEAD_ROWS_EVERY {
            return;
        }
        let Ok(turn) = self.vacuuming.clone().try_acquire_owned() else { return };
        self.written.store(0, Ordering::Relaxed);
        let database = self.clone();
        tokio::spawn(async move {
            if let Err(error) = database.vacuum().await {
                tracing::debug!("vacuuming is left to the server: {error}");
            }
            drop(turn);
        });
    }

    async fn vacuum(&self) -> Result<(), Error> {
        let sql = "SELECT oid::regclass::text FROM pg_class
                   WHERE relnamespace = 'sea_streamer'::regnamespace AND relkind = 'r' AND pg_has_role(relowner, 'USAGE')
                     AND pg_stat_get_dead_tuples(oid) > 50 + pg_stat_get_live_tuples(oid) / 5";
        let tables: Vec<String> = self.column(sql, &[]).await?;
        if tables.is_empty() {
            return Ok(());
        }
        let vacuum = format!("VACUUM (SKIP_LOCKED, TRUNCATE false) {}", tables.join(", "));
        self.connect_for_long().await?.run(&vacuum).await
    }
}
