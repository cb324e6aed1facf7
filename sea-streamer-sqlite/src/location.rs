//! Which database a URL means, and how it is opened.

use std::{path::PathBuf, time::Duration};

use sea_streamer_types::{
    Error, ErrorKind, Result, StreamUrl,
    backend::{Address, OptionValue},
    internal::AddressExt,
};

pub(crate) const TABLE_SCHEME: &str = "sqlite+table";

/// What a receipt survives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Durability {
    /// `durability=power`: a power cut. Each commit waits for the disk.
    Power,
    /// `durability=process`: a killed process. A power cut or a crash of the system may undo the
    /// latest commits, but leaves the file sound.
    Process,
}

impl OptionValue for Durability {
    fn parse(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "power" => Ok(Self::Power),
            "process" => Ok(Self::Process),
            _ => Err(wrong(format!("{text:?} is not one of power, process"))),
        }
    }
}

/// How the database is used. Each option is also a URL option of the same name, and the URL wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SqliteOptions {
    pub(crate) durability: Durability,
    pub(crate) busy_timeout: Duration,
    /// Whether our tables may be added to another application's database.
    pub(crate) may_be_guest: bool,
}

impl Default for SqliteOptions {
    fn default() -> Self {
        Self {
            durability: Durability::Power,
            busy_timeout: Duration::from_secs(120),
            may_be_guest: false,
        }
    }
}

impl SqliteOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Default: [`Durability::Power`].
    #[must_use]
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = durability;
        self
    }

    /// How long to wait for another process's lock. Default: 2 minutes.
    #[must_use]
    pub fn busy_timeout(mut self, timeout: Duration) -> Self {
        self.busy_timeout = timeout;
        self
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Location {
    File(PathBuf, SqliteOptions),
    Memory(String),
}

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

pub(crate) fn parse(url: StreamUrl, options: SqliteOptions) -> Result<(Address, Location)> {
    if url.user().or(url.password()).is_some() {
        return Err(wrong("this URL takes no credentials; in a path, write @ as %40"));
    }
    let options = SqliteOptions {
        durability: url.option("durability")?.unwrap_or(options.durability),
        busy_timeout: url.option("busy_timeout")?.unwrap_or(options.busy_timeout),
        may_be_guest: url.scheme() == TABLE_SCHEME,
    };
    // What a URL calls its host is the first part of a relative path.
    let first = url.hosts().iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let (location, server_segments) = match (url.scheme(), url.option::<String>("file")?) {
        ("memory", None) if !first.is_empty() => (Location::Memory(first), 0),
        ("memory", _) => {
            return Err(wrong("a memory URL has a name and no file, as in memory://test/orders"));
        }
        ("sqlite" | TABLE_SCHEME, Some(file)) if first.is_empty() && !file.is_empty() => {
            (in_file(&file, options)?, 0)
        }
        ("sqlite" | TABLE_SCHEME, Some(_)) => {
            return Err(wrong(
                "with file=, the path is just the streams, as in sqlite:///orders?file=app.data",
            ));
        }
        ("sqlite" | TABLE_SCHEME, None) => {
            let parts: Vec<_> = [first].into_iter().chain(url.segments()).collect();
            let is_file = |part: &String| {
                [".db", ".sqlite", ".sqlite3"].iter().any(|end| part.to_lowercase().ends_with(end))
            };
            let last = parts.iter().position(is_file).ok_or_else(|| {
                wrong(
                    "the URL names no file that ends in .db, .sqlite or .sqlite3; write \
                     sqlite://data/app.db/orders, or sqlite:///orders?file=app.data",
                )
            })?;
            (in_file(&parts[..=last].join("/"), options)?, last)
        }
        _ => return Err(wrong("the scheme must be sqlite://, sqlite+table:// or memory://")),
    };
    let address =
        Address::new(url, server_segments, &["busy_timeout", "durability", "file"], |_| false)?
            .with_server_option("file");
    Ok(match &location {
        // One file then has one name, however the URL spelt it.
        Location::File(path, _) => {
            (address.with_server(format!("sqlite://{}", path.display())), location)
        }
        Location::Memory(_) => (address, location),
    })
}

fn in_file(path: &str, options: SqliteOptions) -> Result<Location> {
    if path.starts_with("~/") {
        return Err(wrong(
            "~ is not expanded in a URL; write the whole path, as in sqlite://$HOME/app.db",
        ));
    }
    let path = std::path::absolute(path)
        .map_err(|cause| wrong("the path cannot be resolved").with_source(cause.to_string()))?;
    Ok(Location::File(path, options))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_ends_at_the_first_database_extension() {
        let here = std::env::current_dir().unwrap();
        for (url, path, streams) in [
            ("sqlite://app.db/a,b", "app.db", &["a", "b"][..]),
            ("sqlite://./data/my%20app.SQLITE3/x.db/y", "data/my app.SQLITE3", &["x.db/y"]),
            ("sqlite:///absolute/app.sqlite", "/absolute/app.sqlite", &[]),
            ("sqlite:///orders?file=data/app.data", "data/app.data", &["orders"]),
        ] {
            let (address, location) = parse(url.parse().unwrap(), SqliteOptions::new()).unwrap();
            assert_eq!(location, Location::File(here.join(path), SqliteOptions::new()), "{url}");
            assert_eq!(
                address.streams().iter().map(|stream| stream.as_str()).collect::<Vec<_>>(),
                streams
            );
        }
        let error =
            parse("sqlite://data/orders".parse().unwrap(), SqliteOptions::new()).unwrap_err();
        assert!(error.to_string().contains("file="), "{error}");
    }
}
