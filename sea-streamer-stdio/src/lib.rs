//! The `stdio://` backend: messages are lines on standard input and output, so that a program can
//! be tested in a shell pipe.

mod error;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod input;
mod lines;
mod options;
mod output;
mod own_types;
mod queue;
mod terminal;

use std::{
    any::Any,
    fmt,
    fs::File,
    io::{Read, Write},
    sync::{Arc, LazyLock},
};

use error::io_error;
pub use format::Format;
use input::Input;
pub use options::StdioOptions;
use output::{LineWriter, Output};
pub use own_types::{StdioConsumer, StdioMessage, StdioProducer};
use queue::LineQueue;
use sea_streamer_types::{
    Capabilities, Error, ErrorKind, Mode, Result, StreamName, StreamUrl, Streamer,
    backend::{
        Address, Backend, Queue, Subscription, Writer, WriterSettings, async_trait, off_runtime,
    },
    internal::{AddressExt, Pipe},
};
#[doc(hidden)]
pub use terminal::escape_for_terminal;

static STDIN: LazyLock<Arc<Input>> = LazyLock::new(|| Input::new(Box::new(std::io::stdin())));
static STDOUT: LazyLock<Arc<Output>> = LazyLock::new(|| Output::new(terminal::stdout()));

/// A [`Streamer`] over lines of text.
#[derive(Clone, Debug)]
pub struct StdioStreamer(Arc<Stdio>);

#[derive(Clone)]
struct Stdio {
    address: Address,
    options: StdioOptions,
    input: Arc<Input>,
    output: Arc<Output>,
    /// That costs an allocation for each message, so only a [`StdioConsumer`] does it.
    numbers_lines: bool,
}

impl StdioStreamer {
    /// Uses the process's standard input and output. The URL is like `stdio:///orders`.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] for a bad URL.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url.parse()?, StdioOptions::new()).await
    }

    /// [`connect`](Self::connect) with options, which the URL's own override.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] for a bad URL, and [`ErrorKind::Backend`] if its `file=` cannot be opened.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect_with(url: StreamUrl, options: StdioOptions) -> Result<Self> {
        let Some(path) = url.option::<String>("file")? else {
            return Self::new(url, options, STDIN.clone(), STDOUT.clone());
        };
        let file = off_runtime(move || {
            File::open(&path).map_err(|cause| io_error(&format!("open {path:?}"), cause))
        });
        Self::new(url, options, Input::new(Box::new(file.await?)), STDOUT.clone())
    }

    /// Uses `input` and `output`, such as files or pipes, in place of the standard ones. Each is
    /// read or written on a thread of its own.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] for a bad URL.
    pub fn with_io(
        url: StreamUrl,
        options: StdioOptions,
        input: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
    ) -> Result<Self> {
        Self::new(url, options, Input::new(Box::new(input)), Output::new(Box::new(output)))
    }

    fn new(
        url: StreamUrl,
        options: StdioOptions,
        input: Arc<Input>,
        output: Arc<Output>,
    ) -> Result<Self> {
        if url.scheme() != "stdio"
            || !url.hosts().is_empty()
            || url.user().or(url.password()).is_some()
        {
            let message = "a stdio URL has no host; write three slashes, as in stdio:///orders";
            return Err(Error::new(ErrorKind::Config, message));
        }
        let address = Address::new(url, 0, options::NAMES, |_| false)?;
        let options = options.overridden_by(address.url())?;
        let pipe = match address.url().option::<String>("file")? {
            Some(_) => Pipe::File,
            None => Pipe::Shared("format", format!("{:?}", options.format)),
        };
        let address = address.with_pipe(pipe);
        Ok(Self(Arc::new(Stdio { address, options, input, output, numbers_lines: false })))
    }
}

impl Streamer for StdioStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        self.0.clone()
    }
}

#[async_trait]
impl Backend for Stdio {
    fn address(&self) -> &Address {
        &self.address
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        Ok(vec![Some(assumed.unwrap_or(1)); streams.len()])
    }

    async fn writer(&self, _: &WriterSettings) -> Result<Box<dyn Writer>> {
        if self.address.url().option::<String>("file")?.is_some() {
            return Err(Error::new(
                ErrorKind::Config,
                "file= is only read; to write a file, redirect stdout",
            ));
        }
        Ok(Box::new(LineWriter::open(self.output.clone(), self.options.format)?))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        if subscription.mode != Mode::RealTime {
            tracing::warn!(
                "stdio stores no positions, so group {:?} reads whatever input it is given",
                subscription.group
            );
        }
        Ok(Box::new(LineQueue::new(&self.input, &self.options, self.numbers_lines, subscription)))
    }

    fn streamer(&self) -> Option<Box<dyn Any + Send>> {
        Some(Box::new(StdioStreamer(Arc::new(self.clone()))))
    }
}

impl fmt::Debug for Stdio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.url().fmt(f)
    }
}
