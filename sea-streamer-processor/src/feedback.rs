//! Keeps an application from reading its own output by a pattern or a wildcard.

use std::sync::Arc;

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Capability, Result, StreamName, Streamer,
    backend::{Backend, Subscription},
    internal::is_same_server,
};

/// What an application reads from one output's server.
pub(crate) struct Feedback {
    backend: Arc<dyn Backend>,
    inputs: Vec<Subscription>,
}

impl Feedback {
    pub(crate) fn new<'a>(
        output: &SeaStreamer,
        inputs: impl Iterator<Item = (&'a SeaStreamer, &'a Subscription)>,
    ) -> Self {
        let can = output.capabilities();
        let gives_back = can.has(Capability::Replay) || can.has(Capability::Sessions);
        let inputs = inputs
            .filter(|(input, _)| gives_back && is_same_server(&input.server(), &output.server()));
        Self { backend: output.backend(), inputs: inputs.map(|(_, it)| it.clone()).collect() }
    }

    pub(crate) fn check(&self, stream: &StreamName) -> Result<()> {
        let by = |input: &Subscription| {
            let pattern = input.pattern().filter(|it| it.matches(stream));
            let filter = input.streams.iter().find(|it| self.backend.filter_covers(it, stream));
            pattern
                .map(|it| format!("match={it}"))
                .or(filter.map(|it| format!("the filter {it:?}")))
        };
        let Some(by) = self.inputs.iter().find_map(by) else { return Ok(()) };
        let problem =
            format!("an output is also an input, by {by}, so its messages would go round for ever");
        Err(crate::wrong(problem).with_stream(stream))
    }
}
