//! Connects a processor's URLs, and refuses a guarantee that they cannot keep. Nothing is
//! subscribed to or written before that.

use std::{collections::BTreeSet, sync::Arc};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Capability, Error, ErrorKind, Mode, Result, StreamName, StreamUrl, Streamer, TaskOptions,
    backend::Subscription, internal::AddressExt,
};

use crate::{Guarantee, OnFailure, Processor, emitter::Output, wrong};

pub(crate) struct Plan {
    pub(crate) guarantee: Guarantee,
    pub(crate) inputs: Vec<(SeaStreamer, Subscription)>,
    pub(crate) outputs: Arc<[Output]>,
    /// One for each of the outputs.
    pub(crate) output_streamers: Vec<SeaStreamer>,
}

impl Plan {
    pub(crate) async fn make(processor: &Processor) -> Result<Self> {
        let outputs = processor.outputs.iter().map(|(_, url)| url);
        let registry =
            processor.own.added_to(&processor.registry, processor.inputs.iter(), outputs)?;
        let mut guarantees = Vec::new();
        let mut inputs = Vec::new();
        for url in &processor.inputs {
            let url: StreamUrl = url.parse()?;
            guarantees.extend(url.option::<Guarantee>("guarantee")?);
            let streamer = registry.connect_url(url).await?;
            let subscription = Subscription::of(&*streamer.backend(), processor.options.clone())?;
            if subscription.auto_ack {
                return Err(wrong(
                    "a processor acknowledges input when its output is written; remove ack=auto",
                ));
            }
            inputs.push((streamer, subscription));
        }
        if inputs.is_empty() {
            return Err(wrong("a processor needs an input"));
        }
        if guarantees.windows(2).any(|pair| pair[0] != pair[1]) {
            return Err(wrong("the inputs' URLs differ in guarantee=, and a processor has one"));
        }

        let (mut outputs, mut output_streamers) = (Vec::<Output>::new(), Vec::new());
        for (name, url) in &processor.outputs {
            let streamer = registry.connect(url).await?;
            let streams = if name.is_some() {
                vec![streamer.url_stream()?]
            } else {
                streamer.url_streams()?
            };
            for stream in streams {
                let name = Some(name.clone().unwrap_or(stream.to_string()));
                if let Some(name) =
                    name.as_ref().filter(|_| outputs.iter().any(|output| output.name == name))
                {
                    return Err(wrong(format!(
                        "two outputs are called {name:?}; tell them apart with named_output"
                    )));
                }
                outputs.push(Output { name, stream, backend: streamer.backend() });
                output_streamers.push(streamer.clone());
            }
        }
        if let OnFailure::DeadLetter(url) = &processor.settings.on_failure {
            let streamer = registry.connect(url).await?;
            outputs.push(Output {
                name: None,
                stream: streamer.url_stream()?,
                backend: streamer.backend(),
            });
            output_streamers.push(streamer);
        }
        let guarantee = guarantees.pop().or(processor.guarantee).unwrap_or(Guarantee::AtLeastOnce);
        Ok(Self { guarantee, inputs, outputs: outputs.into(), output_streamers })
    }

    /// The inputs' groups, which name the processor in logs and metrics.
    pub(crate) fn groups(&self) -> String {
        let groups = self.inputs.iter().map(|(_, subscription)| subscription.group.as_str());
        Vec::from_iter(groups.filter(|group| !group.is_empty()).collect::<BTreeSet<_>>()).join(",")
    }

    pub(crate) async fn check_guarantee(&self) -> Result<()> {
        if self.guarantee == Guarantee::ExactlyOnce {
            if let Some(obstacle) = self.obstacle_to_exactly_once() {
                return Err(refusal_of_exactly_once(&obstacle));
            }
            return self.outputs[0].backend.check_transaction(&self.written_streams()?).await;
        }
        for (streamer, subscription) in &self.inputs {
            if subscription.mode == Mode::RealTime
                && streamer.capabilities().has(Capability::Replay)
            {
                tracing::warn!(
                    "{:?} is read without a group, so no position is stored and a restart skips \
                     messages or repeats them; add group=NAME",
                    subscription.streams
                );
            }
        }
        Ok(())
    }

    fn obstacle_to_exactly_once(&self) -> Option<String> {
        let mut tasks = std::collections::HashSet::new();
        for (streamer, subscription) in &self.inputs {
            if let Some(obstacle) = obstacle_in_input(streamer) {
                return Some(obstacle);
            } else if subscription.mode == Mode::RealTime {
                return Some("needs a group, which names its checkpoints; add group=NAME".into());
            } else if subscription.work_queue {
                return Some("needs each shard read in order, which balance=messages gives up; use balance=shards".into());
            } else if let Some(stream) =
                subscription.streams.iter().find(|&s| !tasks.insert((&subscription.group, s)))
            {
                return Some(format!(
                    "cannot tell two inputs called {stream:?} apart; give them different groups"
                ));
            }
        }
        let Some(first) = self.output_streamers.first() else {
            return Some("keeps its checkpoints with its output, so it needs one".into());
        };
        self.output_streamers.iter().find_map(|other| {
            Some(if !other.capabilities().has(Capability::Transactions) {
                format!("needs output with transactions, and {} has none; use a sqlite:// file, or at-least-once", other.server())
            } else if other.server() != first.server() {
                format!(
                    "needs all outputs, dead letters too, on one server, not on both {} and {}; \
                     write to one, and relay from there",
                    first.server(),
                    other.server()
                )
            } else if !share_a_connection(other, first) {
                "writes all outputs over one connection; give their URLs the same credentials and options".into()
            } else {
                return None;
            })
        })
    }

    /// Each output with its `shards=`.
    fn written_streams(&self) -> Result<Vec<(StreamName, Option<u32>)>> {
        let with_shards = |output: &Output| {
            Ok((output.stream.clone(), output.backend.address().url().option("shards")?))
        };
        self.outputs.iter().map(with_shards).collect()
    }

    pub(crate) fn task_options(&self) -> Result<TaskOptions> {
        self.written_streams().map(task_options)
    }
}

/// `obstacle` completes "exactly-once".
pub(crate) fn refusal_of_exactly_once(obstacle: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("exactly-once {obstacle}"))
}

pub(crate) fn obstacle_in_input(input: &SeaStreamer) -> Option<String> {
    (!input.capabilities().has(Capability::Replay)).then(|| {
        format!(
            "needs input that can be read again, and {} cannot; use a sqlite:// file, or at-least-once",
            input.server()
        )
    })
}

/// For a task that writes these streams, each with its `shards=`.
pub(crate) fn task_options(streams: Vec<(StreamName, Option<u32>)>) -> TaskOptions {
    streams.into_iter().fold(TaskOptions::new(), |options, written| match written {
        (stream, Some(shards)) => options.shards(stream, shards),
        (stream, None) => options.stream(stream),
    })
}

/// Whether one transaction can serve both.
pub(crate) fn share_a_connection(one: &SeaStreamer, other: &SeaStreamer) -> bool {
    one.capabilities().has(Capability::Transactions)
        && one.backend().address().shares_connection_with(other.backend().address())
}
