//! Connections that speak the replication protocol.

use std::time::Duration;

use pgwire_replication::{
    Lsn, PgWireError, ReplicationClient, ReplicationConfig, SslMode, TlsConfig,
};
use sea_streamer_net::tls::Verify;
use sea_streamer_sql::table::quoted;
use sea_streamer_types::{Error, ErrorKind, Result};
use tokio::time::timeout;
use tokio_postgres::config::SslMode as Mode;

use super::record::CaptureName;
use crate::{database::Database, failure, options::Target};

/// These decide the text of values, which must not depend on the server's or the user's settings.
pub(super) const TEXT_SETTINGS: [(&str, &str); 5] = [
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "iso_8601"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "3"),
];

/// The client counts its queue in rows, whatever their size.
const QUEUED_ROWS: usize = 128;

fn tls_of(target: &Target, host: &str) -> TlsConfig {
    let mode = match (target.ssl_mode, target.verify) {
        _ if host.starts_with('/') => SslMode::Disable,
        (Mode::Disable, _) => SslMode::Disable,
        (Mode::Prefer, _) => SslMode::Prefer,
        (_, Verify::Nothing) => SslMode::Require,
        (_, Verify::Chain) => SslMode::VerifyCa,
        (_, Verify::Name) => SslMode::VerifyFull,
    };
    TlsConfig {
        mode,
        ca_pem_path: target.tls.ca.clone(),
        sni_hostname: Some(host.to_owned()),
        client_cert_pem_path: target.tls.certificate.clone(),
        client_key_pem_path: target.tls.key.clone().or(target.tls.certificate.clone()),
    }
}

/// A session that takes commands until it is started: at the first of these positions, confirming the second.
pub(super) async fn connect(
    database: &Database,
    host: usize,
    name: &CaptureName,
    (start, confirmed): (u64, u64),
) -> Result<ReplicationClient> {
    let target = &database.target;
    let (host, port) = &target.hosts[host];
    let password = match &target.options.password {
        Some(secret) => secret.reveal().await?,
        None => String::new(),
    };
    let ours = TEXT_SETTINGS.map(|(name, value)| format!(" -c {name}={value}")).concat();
    let settings = format!(
        "{}{ours} -c statement_timeout=0 -c lock_timeout=0 -c idle_in_transaction_session_timeout=0",
        target.settings.as_deref().unwrap_or_default()
    );
    let config = ReplicationConfig::new(
        host,
        &target.user,
        password,
        &target.database,
        &name.slot,
        &*name.slot,
    )
    .with_port(*port)
    .with_tls(tls_of(target, host))
    .with_application_name(&target.application_name)
    .with_options(settings)
    .with_start_lsn(Lsn::from_u64(start))
    .with_ack_lsn(Lsn::from_u64(confirmed))
    .with_status_interval(Duration::from_secs(1))
    .with_buffer_size(QUEUED_ROWS);
    let connecting = async {
        let mut client = ReplicationClient::connect_gated(config).await?;
        client.identify_system().await.map(|_| client)
    };
    match timeout(target.options.connect_timeout, connecting).await {
        Ok(connected) => connected.map_err(|error| failure(database, error)),
        Err(_) => Err(failure::broken("no answer within connect_timeout")
            .with_server(database.address().server())),
    }
}

pub(super) fn failure(database: &Database, error: PgWireError) -> Error {
    let error = match &error {
        // The client has the server's code only in this form.
        PgWireError::Server(text) => {
            match text.strip_suffix(')').and_then(|it| it.rsplit_once(" (SQLSTATE ")) {
                Some((words, failure::NO_RIGHT)) => {
                    failure::refusal(failure::NO_RIGHT, words.into()).context(format_args!(
                        "cannot replicate; run ALTER ROLE {} REPLICATION",
                        quoted(&database.target.user)
                    ))
                }
                Some((words, "53400")) => Error::new(
                    ErrorKind::Backend,
                    "raise max_replication_slots, or delete a group that is not needed",
                )
                .with_source(words.to_owned()),
                // The slot is gone or invalid, which the next start finds and reports.
                Some((words, "42704" | "55000")) => failure::broken(words),
                Some((words, code)) => failure::refusal(code, words.into()),
                None => failure::broken(text),
            }
        }
        PgWireError::Auth(_) | PgWireError::Tls(_) => {
            Error::new(ErrorKind::Unauthorized, "cannot log in for replication")
                .with_source(error.to_string())
        }
        PgWireError::MessageTooLarge { .. } => Error::new(ErrorKind::TooLarge, error.to_string()),
        _ => failure::broken(error),
    };
    error.with_server(database.address().server())
}
