use std::collections::BTreeSet;

use crate::{
    ConsumerOptions, Error, ErrorKind, Loss, ProducerOptions, Result, ShardId, StreamName,
    StreamUrl,
    model::{limits::check_name, pattern::Pattern},
};

/// A URL as its backend understands it: a server, some streams and options that are all known.
#[derive(Clone, Debug)]
pub struct Address {
    url: StreamUrl,
    server: String,
    streams: Vec<StreamName>,
    /// An option that only spells the server's name.
    server_option: Option<&'static str>,
    pipe: Option<Pipe>,
}

/// What a backend that cannot replay takes its messages from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pipe {
    /// One input for all such streamers, such as stdin. It has the option that says how to decode that,
    /// with its value.
    Shared(&'static str, String),
    /// Something that is all there, so that a pause does not mean that it has been caught up with.
    File,
}

/// These matter to a producer, but not to how a transaction reaches its server.
const PER_STREAM_OPTIONS: [&str; 4] = ["buffer", "close_timeout", "delivery_timeout", "shards"];

impl Address {
    /// Divides `url` after the first `server_segments` of its path; the rest names the streams.
    ///
    /// `options` are the backend's own option names. `passed_on` accepts further names, which the
    /// backend hands to its client library.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] for an unknown option, a bad value or a bad stream name.
    pub fn new(
        url: StreamUrl,
        server_segments: usize,
        options: &[&str],
        passed_on: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        url.check_options(options, passed_on)?;
        // A bad value is reported at once, not after the server has been waited for.
        ConsumerOptions::new().overridden_by(&url)?;
        ProducerOptions::new().overridden_by(&url)?;
        let names = url.names_after(server_segments);
        names.iter().try_for_each(|name| check_name("stream", name))?;
        if url.option::<Pattern>("match")?.is_some() && !names.is_empty() {
            return Err(Error::config(
                "the URL has both streams and match=; add them to the pattern, with commas",
            ));
        }
        Ok(Self {
            server: url.server(server_segments),
            streams: names.into_iter().map(|name| StreamName::from(name).kept()).collect(),
            url,
            server_option: None,
            pipe: None,
        })
    }

    /// Names the server in another way, as when URLs that look different mean the same one.
    #[must_use]
    pub fn with_server(self, server: String) -> Self {
        Self { server, ..self }
    }

    /// The whole URL.
    pub fn url(&self) -> &StreamUrl {
        &self.url
    }

    /// The server as a URL without credentials or options.
    pub fn server(&self) -> &str {
        &self.server
    }

    /// The streams that the URL names; there may be none.
    pub fn streams(&self) -> &[StreamName] {
        &self.streams
    }

    /// An error that names this server.
    pub fn error(&self, kind: ErrorKind, message: impl Into<String>) -> Error {
        Error::new(kind, message).with_server(&self.server)
    }

    /// The [`DataLoss`](ErrorKind::DataLoss) error for what became of a shard.
    pub fn loss(&self, shard: &ShardId, loss: Loss) -> Error {
        let message = format!("in shard {}, {loss}; {}", shard.index(), loss.way_on());
        self.error(ErrorKind::DataLoss, message).with_loss(shard, loss)
    }

    /// The error for a change that only a group without live members allows.
    pub fn group_in_use(&self, group: &str) -> Error {
        let message = format!(
            "group {group:?} has live members; stop them first, or wait for a dead one's lease"
        );
        self.error(ErrorKind::GroupInUse, message)
    }

    /// The error for a commit by a holder whose task somebody else has opened since.
    pub fn fenced(&self) -> Error {
        self.error(
            ErrorKind::Fenced,
            "the task has been opened by a later holder, or the server has lost it",
        )
    }

    pub(crate) fn required_streams(&self) -> Result<&[StreamName]> {
        match self.streams() {
            [] if self.url.options().any(|(name, _)| name == "match") => Err(Error::config(
                "match= is for consumers and the inputs of processors; here the URL must name its stream",
            )),
            [] => Err(Error::config(format!(
                "the URL {0} names no stream; add one, as in {0}/orders",
                self.server
            ))),
            streams => Ok(streams),
        }
    }

    /// The error for a stream that must exist and does not.
    pub fn no_such_stream(&self, stream: &StreamName) -> Error {
        self.error(ErrorKind::NotFound, "the stream does not exist").with_stream(stream)
    }

    pub(crate) fn cannot(&self, what: &str) -> Error {
        let message = format!("{}:// cannot {what}", self.url.scheme());
        Error::new(ErrorKind::Unsupported, message)
    }
}

/// Whether two [servers](Address::server) are one, as far as their names tell.
pub fn is_same_server(one: &str, other: &str) -> bool {
    let usual =
        |server: &str| server.replace("localhost", "127.0.0.1").replace("[::1]", "127.0.0.1");
    usual(one) == usual(other)
}

/// What this project's own crates tell each other through an address.
pub trait AddressExt: Sized {
    /// Names an option that only spells the server's name.
    #[must_use]
    fn with_server_option(self, name: &'static str) -> Self;

    /// Says what a backend that cannot replay reads.
    #[must_use]
    fn with_pipe(self, pipe: Pipe) -> Self;

    /// What [`with_pipe`](Self::with_pipe) has said.
    fn pipe(&self) -> Option<&Pipe>;

    /// Whether both name one server, and reach it with the same credentials and settings.
    fn shares_connection_with(&self, other: &Self) -> bool;
}

impl AddressExt for Address {
    fn with_server_option(self, name: &'static str) -> Self {
        Self { server_option: Some(name), ..self }
    }

    fn with_pipe(self, pipe: Pipe) -> Self {
        Self { pipe: Some(pipe), ..self }
    }

    fn pipe(&self) -> Option<&Pipe> {
        self.pipe.as_ref()
    }

    fn shares_connection_with(&self, other: &Self) -> bool {
        let settings = |Self { url, server_option, .. }: &Self| {
            let matters =
                |name| !PER_STREAM_OPTIONS.contains(&name) && Some(name) != *server_option;
            let own = url.options().filter(|(name, _)| matters(name));
            let own: BTreeSet<_> = own.map(|(name, value)| format!("{name}={value}")).collect();
            (own, url.user().map(str::to_owned), url.password().map(str::to_owned))
        };
        self.server == other.server && settings(self) == settings(other)
    }
}
