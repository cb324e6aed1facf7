//! Which database a URL means, and how to reach it.

use std::{path::PathBuf, time::Duration};

use sea_streamer_net::tls::{TlsOptions, Verify};
use sea_streamer_types::{
    Result, Secret, StreamUrl,
    backend::{Address, OptionValue},
    internal::AddressExt,
};
use tokio_postgres::config::{ChannelBinding, SslMode};

use crate::wrong;

const NAMES: &[&str] = &[
    "application_name",
    "channel_binding",
    "connect_timeout",
    "host",
    "on_truncate",
    "options",
    "password",
    "password_env",
    "password_file",
    "port",
    "response_timeout",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "target_session_attrs",
    "user",
];

/// What a capture does when its table is truncated, which names no row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnTruncate {
    /// `on_truncate=stop`: fails.
    Stop,
    /// `on_truncate=skip`: warns and goes on, so that a copy keeps the rows.
    Skip,
}

impl OptionValue for OnTruncate {
    fn parse(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "stop" => Ok(Self::Stop),
            "skip" => Ok(Self::Skip),
            _ => Err(wrong(format!("{text:?} is not one of stop, skip"))),
        }
    }
}

/// How to talk to PostgreSQL. Each option is also a URL option of the same name, and the URL wins. The
/// parameters of a usual connection URL, such as `sslmode`, are given there.
#[derive(Clone, Debug)]
pub struct PostgresOptions {
    pub(crate) connect_timeout: Duration,
    pub(crate) response_timeout: Duration,
    pub(crate) on_truncate: OnTruncate,
    pub(crate) password: Option<Secret>,
}

impl Default for PostgresOptions {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(10),
            response_timeout: Duration::from_secs(60),
            on_truncate: OnTruncate::Stop,
            password: None,
        }
    }
}

impl PostgresOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long connecting to a host may take. Default: 10 seconds.
    #[must_use]
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// How long a statement may take before its connection is replaced. Default: 1 minute.
    #[must_use]
    pub fn response_timeout(self, response_timeout: Duration) -> Self {
        Self { response_timeout, ..self }
    }

    /// Default: [`OnTruncate::Stop`].
    #[must_use]
    pub fn on_truncate(self, on_truncate: OnTruncate) -> Self {
        Self { on_truncate, ..self }
    }

    /// The password. It is read for each new connection. Default: `PGPASSWORD`, if that is set.
    #[must_use]
    pub fn password(self, password: Secret) -> Self {
        Self { password: Some(password), ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Streams,
    Capture,
    Table,
}

pub(crate) struct Target {
    pub(crate) address: Address,
    pub(crate) role: Role,
    pub(crate) options: PostgresOptions,
    /// A name that begins with a slash is the directory of a Unix socket.
    pub(crate) hosts: Vec<(String, u16)>,
    pub(crate) database: String,
    pub(crate) user: String,
    pub(crate) application_name: String,
    /// libpq's `options`: settings for each session.
    pub(crate) settings: Option<String>,
    pub(crate) ssl_mode: SslMode,
    pub(crate) channel_binding: ChannelBinding,
    pub(crate) verify: Verify,
    pub(crate) tls: TlsOptions,
}

impl Target {
    pub(crate) fn of(url: StreamUrl, options: PostgresOptions) -> Result<Self> {
        let role = match url.scheme() {
            "postgres" | "postgresql" => Role::Streams,
            "postgres+cdc" | "postgresql+cdc" => Role::Capture,
            "postgres+table" | "postgresql+table" => Role::Table,
            _ => return Err(wrong("the scheme must be postgres, postgres+cdc or postgres+table")),
        };
        let address = Address::new(url.clone(), 1, NAMES, |_| false)?;
        let text = |name| url.option::<String>(name);
        let database = url.segments().into_iter().next().filter(|name| !name.is_empty());
        let database = database.ok_or_else(|| {
            wrong("the URL names no database, as in postgres://user@localhost/shop/orders")
        })?;
        let from_env = || ["PGUSER", "USER"].into_iter().find_map(|name| std::env::var(name).ok());
        let user = text("user")?.or(url.user().map(str::to_owned)).or_else(from_env);
        let user =
            user.ok_or_else(|| wrong("the URL names no user, as in postgres://user@host/shop"))?;
        let hosts = hosts_of(&url)?;
        let (ssl_mode, verify, tls) = tls_of(&url)?;
        let channel_binding = match text("channel_binding")?.as_deref() {
            None | Some("prefer") => ChannelBinding::Prefer,
            Some("disable") => ChannelBinding::Disable,
            Some("require") if role == Role::Capture => {
                return Err(wrong(
                    "a capture cannot require channel binding; use sslmode=verify-full in its place",
                ));
            }
            Some("require") => ChannelBinding::Require,
            Some(_) => return Err(wrong("channel_binding= is one of disable, prefer, require")),
        };
        if text("target_session_attrs")?
            .is_some_and(|it| !["any", "primary", "read-write"].contains(&&*it))
        {
            return Err(wrong("only a primary will do; remove target_session_attrs="));
        }

        // A table sink is on the same server as its database's streams, since one transaction can write both.
        let scheme = if role == Role::Capture { "postgres+cdc" } else { "postgres" };
        let shown = |(host, port): &(String, u16)| match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{}:{port}", host.replace('/', "%2F")),
        };
        let server =
            format!("{scheme}://{}/{database}", Vec::from_iter(hosts.iter().map(shown)).join(","));
        Ok(Self {
            address: address.with_server(server).with_server_option("host"),
            options: options_of(&url, options)?,
            application_name: text("application_name")?.unwrap_or("sea-streamer".into()),
            settings: text("options")?,
            role,
            hosts,
            database,
            user,
            ssl_mode,
            channel_binding,
            verify,
            tls,
        })
    }
}

fn options_of(url: &StreamUrl, options: PostgresOptions) -> Result<PostgresOptions> {
    // libpq counts it in seconds, and takes 0 for no limit.
    let connect_timeout = match url.option::<u32>("connect_timeout") {
        Ok(seconds) => seconds.filter(|&it| it > 0).map(|it| Duration::from_secs(it.into())),
        Err(_) => url.option("connect_timeout")?,
    };
    let from_env = || {
        std::env::var_os("PGPASSWORD")
            .filter(|it| !it.is_empty())
            .map(|_| Secret::env("PGPASSWORD"))
    };
    let options = PostgresOptions {
        connect_timeout: connect_timeout.unwrap_or(options.connect_timeout),
        response_timeout: url.option("response_timeout")?.unwrap_or(options.response_timeout),
        on_truncate: url.option("on_truncate")?.unwrap_or(options.on_truncate),
        password: url.secret("password")?.or(options.password).or_else(from_env),
    };
    if options.connect_timeout.is_zero() || options.response_timeout.is_zero() {
        return Err(wrong("connect_timeout= and response_timeout= must be above zero"));
    }
    Ok(options)
}

fn hosts_of(url: &StreamUrl) -> Result<Vec<(String, u16)>> {
    let port = u16::try_from(url.option::<u32>("port")?.unwrap_or(5432));
    let port = port.map_err(|_| wrong("a port is a number from 1 to 65535"))?;
    match (url.option::<String>("host")?, url.hosts()) {
        (Some(host), []) => Ok(vec![(host, port)]),
        (Some(_), _) => Err(wrong("the URL has a host and host=; keep one")),
        (None, []) => {
            Err(wrong("the URL names no host; for a Unix socket, add host=/var/run/postgresql"))
        }
        (None, hosts) => {
            Ok(hosts.iter().map(|it| (it.name().to_owned(), it.port().unwrap_or(port))).collect())
        }
    }
}

/// As libpq has it, where naming the roots makes `require` verify too.
fn tls_of(url: &StreamUrl) -> Result<(SslMode, Verify, TlsOptions)> {
    let path = |name| url.option::<String>(name).map(|path| path.map(PathBuf::from));
    let roots = path("sslrootcert")?;
    let are_the_systems = roots.as_deref() == Some("system".as_ref());
    let (mode, verify) = match url.option::<String>("sslmode")?.as_deref() {
        Some("disable") => (SslMode::Disable, Verify::Nothing),
        Some("verify-full") => (SslMode::Require, Verify::Name),
        _ if are_the_systems => (SslMode::Require, Verify::Name),
        Some("verify-ca") => (SslMode::Require, Verify::Chain),
        None | Some("allow" | "prefer" | "require") if roots.is_some() => {
            (SslMode::Require, Verify::Chain)
        }
        Some("require") => (SslMode::Require, Verify::Nothing),
        None | Some("allow" | "prefer") => (SslMode::Prefer, Verify::Nothing),
        Some(_) => {
            return Err(wrong(
                "sslmode= is one of disable, prefer, require, verify-ca, verify-full",
            ));
        }
    };
    let (ca, certificate, key) =
        (roots.filter(|_| !are_the_systems), path("sslcert")?, path("sslkey")?);
    Ok((mode, verify, TlsOptions { ca, certificate, key, ..TlsOptions::default() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_connection_urls_name_one_server() {
        let target = |url: &str| Target::of(url.parse().unwrap(), PostgresOptions::new());
        for url in [
            "postgres://app@db/shop/orders",
            "postgresql://app:secret@db:5432/shop?sslmode=require&connect_timeout=5&channel_binding=require",
            "postgres+table:///shop/public.orders?host=db&user=app&target_session_attrs=read-write",
        ] {
            assert_eq!(target(url).unwrap().address.server(), "postgres://db:5432/shop", "{url}");
        }
        let socket = target("postgres://app@%2Fvar%2Frun:5433/shop").unwrap();
        assert_eq!(socket.hosts, [("/var/run".to_owned(), 5433)]);
        let error = target("postgres://app@db").err().unwrap();
        assert!(error.to_string().contains("no database"), "{error}");
    }
}
