use bytesize::ByteSize;
use sea_streamer::{Result, SeaStreamer, StreamChanges, StreamInfo, StreamOptions, Streamer};
use serde_json::json;

use crate::{
    args::{Alter, Create, StreamCommand},
    terminal::{or_dash, print, print_names, print_table},
};

pub(crate) async fn run(command: StreamCommand, json: bool) -> Result<()> {
    match command {
        StreamCommand::Create(args) => create(args, json).await,
        StreamCommand::Alter(args) => alter(args, json).await,
        StreamCommand::List { url } => {
            let streams = SeaStreamer::connect(&url).await?.list_streams().await?;
            print_names(&streams.iter().map(|stream| stream.as_str()).collect::<Vec<_>>(), json)
        }
        StreamCommand::Describe { url } => {
            let streamer = SeaStreamer::connect(&url).await?;
            for stream in streamer.url_streams()? {
                show(&streamer.describe_stream(&stream).await?, json)?;
            }
            Ok(())
        }
        StreamCommand::Trim { url, before, consent } => {
            let streamer = SeaStreamer::connect(&url).await?;
            let stream = streamer.url_stream()?;
            consent.ask(&format!("delete old messages of {stream:?} on {}", streamer.server()))?;
            streamer.trim_stream(&stream, before).await?;
            show(&streamer.describe_stream(&stream).await?, json)
        }
        StreamCommand::Delete { url, consent } => {
            let streamer = SeaStreamer::connect(&url).await?;
            let streams = streamer.url_streams()?;
            consent.ask(&format!("delete {streams:?} on {}", streamer.server()))?;
            for stream in streams {
                streamer.delete_stream(&stream).await?;
            }
            Ok(())
        }
    }
}

async fn create(args: Create, json: bool) -> Result<()> {
    let mut options = StreamOptions::new();
    options.shards = args.shards;
    options.replication = args.replication;
    options.max_age = args.max_age;
    options.max_bytes = args.max_bytes.map(|size| size.as_u64());
    options.max_messages = args.max_messages;
    options.compact = args.compact;
    let streamer = SeaStreamer::connect(&args.url).await?;
    for stream in streamer.url_streams()? {
        streamer.create_stream(&stream, options.clone()).await?;
        if json {
            show(&streamer.describe_stream(&stream).await?, json)?;
        }
    }
    Ok(())
}

async fn alter(args: Alter, json: bool) -> Result<()> {
    let mut changes = StreamChanges::new();
    changes.shards = args.shards;
    changes.max_age = args.max_age.map(|limit| limit.0.map(Into::into));
    changes.max_bytes = args.max_bytes.map(|limit| limit.0.map(|size| size.as_u64()));
    changes.max_messages = args.max_messages.map(|limit| limit.0);
    let streamer = SeaStreamer::connect(&args.url).await?;
    let streams = streamer.url_streams()?;
    for stream in &streams {
        let had = streamer.describe_stream(stream).await?.shards.len() as u32;
        if let Some(shards) =
            args.shards.filter(|shards| *shards > had && !shards.is_multiple_of(had))
        {
            tracing::warn!(
                "{shards} is no multiple of the {had} shards of {stream:?}, so no topology's state can follow"
            );
        }
    }
    let effect = if args.shards.is_some() { "move their keys for good" } else { "remove messages" };
    args.consent.ask(&format!("alter {streams:?} on {}, which may {effect}", streamer.server()))?;
    for stream in streams {
        streamer.alter_stream(&stream, changes.clone()).await?;
        show(&streamer.describe_stream(&stream).await?, json)?;
    }
    Ok(())
}

fn show(StreamInfo { name, options, shards, .. }: &StreamInfo, json: bool) -> Result<()> {
    let messages: u64 = shards.iter().map(|shard| shard.messages).sum();
    if json {
        let shards = shards.iter().map(|shard| {
            json!({
                "shard": shard.index,
                "first": shard.first.to_string(),
                "end": shard.end.to_string(),
                "messages": shard.messages,
            })
        });
        return print(json!({
            "stream": name.as_str(),
            "messages": messages,
            "replication": options.replication,
            "max_age_ms": options.max_age.map(|age| age.as_millis() as u64),
            "max_bytes": options.max_bytes,
            "max_messages": options.max_messages,
            "compact": options.compact,
            "shards": shards.collect::<Vec<_>>(),
        }));
    }
    let summary = [
        name.to_string(),
        shards.len().to_string(),
        messages.to_string(),
        or_dash(options.replication),
        or_dash(options.max_age.map(humantime::format_duration)),
        or_dash(options.max_bytes.map(ByteSize)),
        or_dash(options.max_messages),
        if options.compact { "yes" } else { "no" }.to_owned(),
    ];
    let header = [
        "STREAM",
        "SHARDS",
        "MESSAGES",
        "REPLICATION",
        "MAX AGE",
        "MAX BYTES",
        "MAX MESSAGES",
        "COMPACT",
    ];
    print_table(header, [summary])?;
    print("")?;
    let rows = shards.iter().map(|s| {
        [s.index.to_string(), s.first.to_string(), s.end.to_string(), s.messages.to_string()]
    });
    print_table(["SHARD", "FIRST", "END", "MESSAGES"], rows)
}
