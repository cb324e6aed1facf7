//! Which part of a URL names the server: hosts or a Unix socket, and then a database.

use sea_streamer_types::{Error, ErrorKind, Result, StreamUrl};

use super::Node;

pub(super) struct Location {
    pub(super) has_tls: bool,
    socket: Option<String>,
    /// Absent for the first, 0.
    pub(super) database: Option<u32>,
    /// How many segments of the path come before the streams.
    pub(super) segments: usize,
}

impl Location {
    pub(super) fn of(url: &StreamUrl) -> Result<Self> {
        let (has_tls, (socket, segments)) = match url.scheme() {
            "redis" | "valkey" if !url.hosts().is_empty() => (false, (None, 0)),
            "rediss" | "valkeys" if !url.hosts().is_empty() => (true, (None, 0)),
            "redis+unix" | "valkey+unix" => {
                (false, socket(url).map(|(path, segments)| (Some(path), segments))?)
            }
            _ => {
                let message = "a Redis URL names a host, as in redis://localhost:6379/orders, or a \
                               socket, as in redis+unix:///run/redis.sock/orders";
                return Err(Error::new(ErrorKind::Config, message));
            }
        };
        let database = url.segments().into_iter().nth(segments);
        let database = database.filter(|s| !s.is_empty() && s.bytes().all(|b| b.is_ascii_digit()));
        Ok(Self {
            has_tls,
            socket,
            segments: segments + usize::from(database.is_some()),
            database: database.map(|number| number.parse().unwrap_or(u32::MAX)).filter(|&n| n > 0),
        })
    }

    pub(super) fn seeds(&self, url: &StreamUrl, usual_port: u16) -> Vec<Node> {
        if let Some(path) = &self.socket {
            return vec![Node { host: path.as_str().into(), port: None }];
        }
        let node = |host: &sea_streamer_types::Host| Node {
            host: host.name().into(),
            port: host.port().or(Some(usual_port)),
        };
        url.hosts().iter().map(node).collect()
    }
}

/// The socket's path, and how many of the URL's segments that takes.
fn socket(url: &StreamUrl) -> Result<(String, usize)> {
    let first = match url.hosts() {
        [] => Some(""),
        [host] if host.port().is_none() => Some(host.name()),
        _ => None,
    };
    let found = first.and_then(|first| {
        let parts: Vec<_> = [first.to_owned()].into_iter().chain(url.segments()).collect();
        let last = match first.contains('/') {
            true => 0,
            false => {
                parts.iter().position(|it| it.ends_with(".sock") || it.ends_with(".socket"))?
            }
        };
        Some((parts[..=last].join("/"), last))
    });
    found.ok_or_else(|| {
        let message = "a socket's path ends in .sock or .socket, as in redis+unix:///run/redis.sock/orders; \
                       write another with %2F for each slash, as in redis+unix://%2Frun%2Fredis/orders";
        Error::new(ErrorKind::Config, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_a_socket_then_a_database_then_streams() {
        let parts = |url: &str| {
            let location = Location::of(&url.parse().unwrap()).map_err(|error| error.kind())?;
            Ok((location.socket.unwrap_or_default(), location.database, location.segments))
        };
        for (url, socket, database, segments) in [
            ("valkey://host/3/a.sock", "", Some(3), 1),
            ("redis+unix:///run/a.sock/b.sock", "/run/a.sock", None, 2),
            ("redis+unix://:secret@/my%20run/a.socket/7/orders", "/my run/a.socket", Some(7), 3),
            ("valkey+unix://a.sock/0/orders", "a.sock", None, 1),
            ("redis+unix://./run/a.sock", "./run/a.sock", None, 2),
            ("redis+unix://%2Frun%2Fredis/a.sock", "/run/redis", None, 0),
        ] {
            assert_eq!(parts(url), Ok((socket.to_owned(), database, segments)), "{url}");
        }
        for url in ["redis+unix:///run/redis/orders", "redis+unix://a.sock:1", "valkey:///a.sock"] {
            assert_eq!(parts(url), Err(ErrorKind::Config), "{url}");
        }
    }
}
