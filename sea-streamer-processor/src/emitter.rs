use std::{fmt, sync::Arc};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Error, ErrorKind, Header, Record, Result, StreamName, Streamer,
    backend::{Backend, Subscription},
    codec::{Encoder, encode},
    internal::check_stream,
};

use crate::feedback::Feedback;

/// Half of what a transaction may hold.
pub(crate) const LARGEST_OUTPUT: usize = 128 << 20;

/// A stream that a processor writes.
pub(crate) struct Output {
    /// `None` for the dead-letter stream, which handlers cannot name.
    pub(crate) name: Option<String>,
    /// `None` for a server, where each record names its stream.
    pub(crate) stream: Option<StreamName>,
    pub(crate) backend: Arc<dyn Backend>,
    feedback: Feedback,
}

impl Output {
    pub(crate) fn new(
        name: Option<String>,
        stream: Option<StreamName>,
        server: &SeaStreamer,
        inputs: &[(SeaStreamer, Subscription)],
    ) -> Result<Self> {
        let feedback = Feedback::new(server, inputs.iter().map(|(input, it)| (input, it)));
        stream.iter().try_for_each(|stream| feedback.check(stream))?;
        Ok(Self { name, stream, backend: server.backend(), feedback })
    }

    /// The name may come from a message.
    fn check_named(&self, stream: &StreamName) -> Result<()> {
        if stream.starts_with("__") {
            return Err(
                crate::wrong("names that start with \"__\" are a server's own").with_stream(stream)
            );
        }
        check_stream(&*self.backend, stream).and_then(|()| self.feedback.check(stream))
    }

    pub(crate) fn own_stream(&self) -> Result<&StreamName> {
        self.stream.as_ref().ok_or_else(|| {
            crate::wrong(
                "the first output names no stream; add one to its URL, or use send_to_stream",
            )
        })
    }
}

/// Records, each with the index of its output. One that names a stream goes there, on that output's server.
pub(crate) type Emitted = Vec<(usize, Record)>;

/// The memory that holding a record takes, roughly.
pub(crate) fn weight(record: &Record) -> usize {
    256 + record.size()
}

/// Collects what one call of a handler sends, up to 128 MiB. Nothing is written unless the call
/// succeeds, and a record that cannot be sent fails the call.
///
/// Each record inherits the input's `traceparent` and `tracestate` headers, unless it has a
/// `traceparent` or the handler takes batches.
pub struct Emitter {
    outputs: Arc<[Output]>,
    records: Emitted,
    trace_context: Vec<Header>,
    bytes: usize,
    refusal: Option<Error>,
}

impl Emitter {
    pub(crate) fn new(outputs: Arc<[Output]>, trace_context: Vec<Header>) -> Self {
        Self { outputs, trace_context, records: Vec::new(), bytes: 0, refusal: None }
    }

    pub(crate) fn finish(self) -> Result<Emitted> {
        self.refusal.map_or(Ok(self.records), Err)
    }

    /// Sends a record to the first output or, if the record names a stream, to the output of that name.
    pub fn send(&mut self, record: impl Into<Record>) {
        let record = record.into();
        self.push_to(self.find(record.stream().map(StreamName::as_str)), record);
    }

    /// Sends a record to the output called `output`.
    pub fn send_to(&mut self, output: &str, record: impl Into<Record>) {
        self.push_to(self.find(Some(output)), record.into());
    }

    /// Sends a record to any stream on the first output's server, as for routing and replies. That output's
    /// URL need name no stream. One that is missing is created, so check a name that comes from a message.
    pub fn send_to_stream(&mut self, stream: impl Into<StreamName>, record: impl Into<Record>) {
        let stream = stream.into();
        let output = self.find(None).and_then(|first| {
            let checked = self.outputs[first].check_named(&stream);
            checked.map(|()| first).map_err(|error| error.with_bad_record(true))
        });
        self.push(output, record.into().with_stream(stream));
    }

    /// Sends a value to the first output. To give it a key or headers, use [`encode`](Self::encode).
    ///
    /// # Errors
    /// The value cannot be encoded, or there is no output.
    pub async fn send_value<T: ?Sized>(
        &mut self,
        codec: &impl Encoder<T>,
        value: &T,
    ) -> Result<()> {
        let record = self.encode(codec, value).await?;
        self.send(record);
        Ok(())
    }

    /// The record for a value that is meant for the first output.
    ///
    /// # Errors
    /// The value cannot be encoded, or there is no output.
    pub async fn encode<T: ?Sized>(&self, codec: &impl Encoder<T>, value: &T) -> Result<Record> {
        encode(codec, value, self.outputs[self.find(None)?].own_stream()?).await
    }

    /// The record for a value that is meant for the output called `output`, where
    /// [`send`](Self::send) takes it.
    ///
    /// # Errors
    /// The value cannot be encoded, or there is no such output.
    pub async fn encode_for<T: ?Sized>(
        &self,
        output: &str,
        codec: &impl Encoder<T>,
        value: &T,
    ) -> Result<Record> {
        let stream = self.outputs[self.find(Some(output))?].own_stream()?;
        Ok(encode(codec, value, stream).await?.with_stream(output))
    }

    fn find(&self, wanted: Option<&str>) -> Result<usize> {
        let names = || self.outputs.iter().map(|output| output.name.as_deref());
        names().position(|name| name.is_some() && (wanted.is_none() || name == wanted)).ok_or_else(
            || {
                let known: Vec<_> = names().flatten().collect();
                crate::wrong(match wanted {
                    Some(name) => format!("there is no output {name:?}; the outputs are {known:?}"),
                    None => "the processor has no output to send to".to_owned(),
                })
            },
        )
    }

    #[inline]
    fn push_to(&mut self, output: Result<usize>, record: Record) {
        // An output's name need not be its stream's.
        let stream = output.as_ref().ok().and_then(|&index| self.outputs[index].stream.as_ref());
        match stream.filter(|_| record.stream().is_some()) {
            Some(stream) => self.push(output, record.with_stream(stream)),
            None => self.push(output, record),
        }
    }

    fn push(&mut self, output: Result<usize>, mut record: Record) {
        if !self.trace_context.is_empty() {
            record = crate::trace::inherit(record, &self.trace_context);
        }
        self.bytes = self.bytes.saturating_add(weight(&record));
        let checked = output.and_then(|index| {
            if self.bytes > LARGEST_OUTPUT {
                return Err(Error::new(
                    ErrorKind::TooLarge,
                    "one call of a handler may emit 128 MiB at most",
                ));
            }
            let output = &self.outputs[index];
            let stream = record.stream().map_or_else(|| output.own_stream(), Ok)?;
            (output.backend)
                .check_message(stream, &record)
                .map(|()| index)
                .map_err(|error| error.with_stream(stream).with_bad_record(true))
        });
        match checked {
            // Most calls emit one record, and a vector would begin with room for four.
            Ok(index) if self.records.is_empty() => self.records = vec![(index, record)],
            Ok(index) => self.records.push((index, record)),
            Err(error) => _ = self.refusal.get_or_insert(error),
        }
    }
}

impl fmt::Debug for Emitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emitter").field("records", &self.records.len()).finish_non_exhaustive()
    }
}
