//! Connects a processor's URLs, and refuses a guarantee that they cannot keep. Nothing is
//! subscribed to or written before that.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Capability, ConsumerOptions, Error, ErrorKind, Mode, Position, Result, StreamName,
    StreamOptions, StreamUrl, Streamer, TaskOptions,
    backend::{Backend, Subscription},
    internal::AddressExt,
};

use crate::{
    Guarantee, OnFailure, Processor,
    emitter::Output,
    policy::Policy,
    settings::{LONGEST_WAIT, agreed},
    wrong,
};

const MOST_DELAYS: usize = 16;

pub(crate) struct Plan {
    pub(crate) guarantee: Guarantee,
    /// The retry streams come first.
    pub(crate) inputs: Vec<(SeaStreamer, Subscription)>,
    pub(crate) policy: Arc<Policy>,
    pub(crate) outputs: Arc<[Output]>,
    /// One for each of the outputs.
    pub(crate) output_streamers: Vec<SeaStreamer>,
}

impl Plan {
    pub(crate) async fn make(processor: &Processor) -> Result<Self> {
        let outputs = processor.outputs.iter().map(|(_, url)| url);
        let registry =
            processor.own.added_to(&processor.registry, processor.inputs.iter(), outputs)?;
        let urls =
            processor.inputs.iter().map(|url| url.parse()).collect::<Result<Vec<StreamUrl>>>()?;
        let guarantee = agreed(&urls, "guarantee")?.or(processor.guarantee);
        let on_failure =
            OnFailure::of(&urls)?.unwrap_or_else(|| processor.settings.on_failure.clone());
        let retry = retry_settings(processor, &urls)?;
        let mut inputs = Vec::new();
        for url in urls {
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

        let (mut outputs, mut output_streamers) = (Vec::<Output>::new(), Vec::new());
        for (name, url) in &processor.outputs {
            let streamer = registry.connect(url).await?;
            let backend = streamer.backend();
            if name.is_none() && backend.address().streams().is_empty() && outputs.is_empty() {
                let name = Some(streamer.server());
                outputs.push(Output::new(name, None, &streamer, &inputs)?);
                output_streamers.push(streamer);
                continue;
            }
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
                outputs.push(Output::new(name, Some(stream), &streamer, &inputs)?);
                output_streamers.push(streamer.clone());
            }
        }
        let (mut delays, own_inputs) = (Vec::new(), inputs.len());
        if let Some((url, wanted)) = retry {
            let streamer = registry.connect(&url).await?;
            let options = retry_options(&streamer, &inputs)?.health(&processor.health);
            let name = streamer.url_stream()?;
            let streams = Vec::from_iter(
                (1..=MOST_DELAYS).map(|number| StreamName::from(format!("{name}.{number}"))),
            );
            let counts = streamer.backend().shard_counts(&streams, None).await?;
            for (place, (stream, count)) in streams.into_iter().zip(counts).enumerate() {
                if place >= wanted.len() && count.is_none() {
                    break;
                }
                inputs.insert(place, (streamer.clone(), options.for_streams(&[&stream])?));
                if let Some(&delay) = wanted.get(place) {
                    delays.push((outputs.len(), delay.min(LONGEST_WAIT)));
                    outputs.push(Output::new(None, Some(stream), &streamer, &inputs)?);
                    output_streamers.push(streamer.clone());
                }
            }
        }
        if let OnFailure::DeadLetter(url) = &on_failure {
            let streamer = registry.connect(url).await?;
            let (stream, server) = (streamer.url_stream()?, streamer.server());
            if streamer.capabilities().has(Capability::Replay) {
                let read = inputs.iter().map(|(streamer, it)| (streamer.server(), &it.streams[..]));
                check_is_no_input(&server, &stream, read)?;
            }
            outputs.push(Output::new(None, Some(stream), &streamer, &inputs)?);
            output_streamers.push(streamer);
        }
        let (guarantee, outputs) =
            (guarantee.unwrap_or(Guarantee::AtLeastOnce), Arc::from(outputs));
        let server = |(streamer, _): &(SeaStreamer, _)| {
            (streamer.server(), streamer.capabilities().has(Capability::Replay))
        };
        let (servers, shared) = (inputs.iter().map(server).collect(), Arc::clone(&outputs));
        let policy = Arc::new(Policy {
            on_failure,
            outputs: shared,
            delays,
            retry_inputs: inputs.len() - own_inputs,
            inputs: servers,
        });
        Ok(Self { guarantee, inputs, policy, outputs, output_streamers })
    }

    pub(crate) fn retry_inputs(&self) -> &[(SeaStreamer, Subscription)] {
        &self.inputs[..self.policy.retry_inputs]
    }

    /// The inputs that the program has named.
    pub(crate) fn own_inputs(&self) -> &[(SeaStreamer, Subscription)] {
        &self.inputs[self.policy.retry_inputs..]
    }

    /// A consumer would wait for a stream that no message has been put off to yet.
    pub(crate) async fn create_retry_streams(&self) -> Result<()> {
        for (streamer, subscription) in self.retry_inputs() {
            let stream = &subscription.streams[..1];
            if streamer.backend().shard_counts(stream, None).await? == [None] {
                match streamer.create_stream(&stream[0], StreamOptions::new()).await {
                    Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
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
                && [Capability::Replay, Capability::Sessions]
                    .iter()
                    .any(|it| streamer.capabilities().has(*it))
            {
                tracing::warn!(
                    "{:?} is read without a group, so no position is stored and a restart skips \
                     messages or repeats them; add group=NAME",
                    subscription.label()
                );
            }
        }
        Ok(())
    }

    fn obstacle_to_exactly_once(&self) -> Option<String> {
        for (place, (streamer, subscription)) in self.inputs.iter().enumerate() {
            let mut earlier = self.inputs[..place].iter().map(|(_, it)| it);
            if let Some(obstacle) = obstacle_in_input(streamer) {
                return Some(obstacle);
            } else if subscription.mode == Mode::RealTime {
                return Some("needs a group, which names its checkpoints; add group=NAME".into());
            } else if subscription.work_queue {
                return Some("needs each shard read in order, which balance=messages gives up; use balance=shards".into());
            } else if let Some(stream) = earlier.find_map(|other| name_in_both(other, subscription))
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
            let (stream, shards) =
                (output.stream.clone()?, output.backend.address().url().option("shards"));
            Some(shards.map(|shards| (stream, shards)))
        };
        self.outputs.iter().filter_map(with_shards).collect()
    }

    pub(crate) fn task_options(&self) -> Result<TaskOptions> {
        let outputs = self.outputs.iter().filter_map(|it| Some((&*it.backend, it.stream.clone()?)));
        Ok(task_options(self.written_streams()?, &tables_among(outputs)?))
    }

    /// The server that has the checkpoints, if there are any.
    pub(crate) fn state_server(&self) -> Option<SeaStreamer> {
        let first = self.output_streamers.first()?;
        first.capabilities().has(Capability::Transactions).then(|| first.for_state())
    }
}

/// A stream's name, or a pattern, by which two inputs of one group could have the same task.
fn name_in_both(one: &Subscription, other: &Subscription) -> Option<String> {
    let mut named = one.streams.iter().chain(&other.streams);
    let shared = named.find(|stream| one.includes(stream) && other.includes(stream));
    let pattern = || one.pattern().and(other.pattern()).map(ToString::to_string);
    shared.map(ToString::to_string).or_else(pattern).filter(|_| one.group == other.group)
}

fn retry_settings(
    processor: &Processor,
    urls: &[StreamUrl],
) -> Result<Option<(String, Vec<Duration>)>> {
    let (url, delays) = processor.retry.clone().unzip();
    match (agreed(urls, "retry")?.or(url), agreed(urls, "retry_delays")?.or(delays)) {
        (None, None) => Ok(None),
        (Some(url), Some(delays)) if (1..=MOST_DELAYS).contains(&delays.len()) => {
            Ok(Some((url, delays)))
        }
        _ => Err(wrong(format!(
            "later retries need retry=URL, and from 1 to {MOST_DELAYS} delays, as in retry_delays=10s,1m,10m"
        ))),
    }
}

fn retry_options(
    server: &SeaStreamer,
    inputs: &[(SeaStreamer, Subscription)],
) -> Result<ConsumerOptions> {
    if ![Capability::Replay, Capability::Positions].iter().all(|it| server.capabilities().has(*it))
    {
        let problem =
            "retry= needs a server that keeps messages, such as sqlite://retries.db/orders";
        return Err(Error::new(ErrorKind::Unsupported, problem).with_server(server.server()));
    }
    let grouped = inputs.iter().map(|(_, it)| it).find(|it| !it.group.is_empty());
    let first = grouped
        .ok_or_else(|| wrong("retry= needs a group, to go on after a restart; add group=NAME"))?;
    let options = ConsumerOptions::new().group(&first.group).from(Position::Earliest);
    Ok(first.lease.into_iter().fold(options, ConsumerOptions::lease))
}

/// Refuses a dead-letter stream that is among the `inputs`, each a server with its streams.
pub(crate) fn check_is_no_input<'a>(
    server: &str,
    letters: &StreamName,
    mut inputs: impl Iterator<Item = (String, &'a [StreamName])>,
) -> Result<()> {
    if inputs.any(|(theirs, streams)| theirs == server && streams.contains(letters)) {
        let problem =
            "the dead-letter stream is also an input, so a bad message would go round for ever";
        return Err(wrong(problem).with_stream(letters));
    }
    Ok(())
}

/// `obstacle` completes "exactly-once".
pub(crate) fn refusal_of_exactly_once(obstacle: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("exactly-once {obstacle}"))
}

pub(crate) fn obstacle_in_input(input: &SeaStreamer) -> Option<String> {
    (!input.capabilities().has(Capability::Replay)).then(|| {
        format!(
            "needs input that can be read again, and {} cannot; relay it into a log first, such as a \
             sqlite:// file, or use at-least-once",
            input.server()
        )
    })
}

/// For a task that writes these streams, each with its `shards=`, of which some may be a user's tables.
pub(crate) fn task_options(
    streams: Vec<(StreamName, Option<u32>)>,
    tables: &[StreamName],
) -> TaskOptions {
    let options = tables.iter().cloned().fold(TaskOptions::new(), TaskOptions::table);
    streams.into_iter().fold(options, |options, written| match written {
        (stream, Some(shards)) => options.shards(stream, shards),
        (stream, None) => options.stream(stream),
    })
}

/// Those of one transaction's outputs that are tables. A transaction tells its outputs by their names alone.
pub(crate) fn tables_among<'a>(
    outputs: impl Iterator<Item = (&'a dyn Backend, StreamName)>,
) -> Result<Vec<StreamName>> {
    let (tables, streams): (Vec<_>, Vec<_>) =
        outputs.partition(|(backend, _)| backend.streams_beside_tables().is_some());
    match tables.iter().find(|(_, table)| streams.iter().any(|(_, stream)| stream == table)) {
        Some((_, name)) => {
            Err(wrong("a table and a stream among the outputs have this name; rename the stream")
                .with_stream(name))
        }
        None => Ok(tables.into_iter().map(|(_, table)| table).collect()),
    }
}

/// Whether one transaction can serve both.
pub(crate) fn share_a_connection(one: &SeaStreamer, other: &SeaStreamer) -> bool {
    one.capabilities().has(Capability::Transactions)
        && one.backend().address().shares_connection_with(other.backend().address())
}
