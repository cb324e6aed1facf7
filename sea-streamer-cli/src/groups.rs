use std::{
    io::IsTerminal,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use sea_streamer::{
    Error, ErrorKind, GroupInfo, Result, SeaStreamer, ShardId, StreamUrl, Streamer, Timestamp,
};
use serde_json::json;
use tokio::time::MissedTickBehavior;

use crate::{
    args::{GroupAt, GroupCommand},
    shutdown::Shutdown,
    terminal::{or_dash, print, print_names, print_table, report},
};

pub(crate) async fn run(command: GroupCommand, json: bool) -> Result<()> {
    match command {
        GroupCommand::List { url } => {
            let groups = SeaStreamer::connect(&url).await?.list_groups().await?;
            print_names(&groups.iter().map(String::as_str).collect::<Vec<_>>(), json)
        }
        GroupCommand::Describe { group, watch } => {
            let (streamer, name) = group.connect().await?;
            if watch {
                let shutdown = Shutdown::on_signal()?;
                shutdown.watch_stdout();
                return shutdown
                    .0
                    .run_until_cancelled(keep_showing(&streamer, &name, json))
                    .await
                    .unwrap_or(Ok(()));
            }
            show(&streamer.describe_group(&name).await?, json)
        }
        GroupCommand::Reset { group, to } => {
            let (streamer, name) = group.connect().await?;
            let streams = streamer.url_streams().unwrap_or_default();
            let streams: Vec<_> = streams.iter().map(|stream| stream.as_str()).collect();
            streamer.reset_group(&name, &streams, to).await?;
            show(&streamer.describe_group(&name).await?, json)
        }
        GroupCommand::Delete { group, consent } => {
            let (streamer, name) = group.connect().await?;
            consent
                .ask(&format!("delete group {name:?}, in all streams on {}", streamer.server()))?;
            streamer.delete_group(&name).await
        }
    }
}

/// A terminal is redrawn. Anything else gets one report after another, and JSON a line for each.
async fn keep_showing(streamer: &SeaStreamer, name: &str, json: bool) -> Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    let (mut ticks, mut last) = (tokio::time::interval(Duration::from_secs(1)), None);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let group = match streamer.describe_group(name).await {
            Err(error) if error.is_retryable() => {
                report(&error);
                continue;
            }
            group => group?,
        };
        if !json {
            let now = total_lag(&group).map(|lag| (lag as f64, Instant::now()));
            let trend =
                std::mem::replace(&mut last, now).zip(now).map(|((before, then), (lag, at))| {
                    format!(", lag {:+.0}/s", (lag - before) / (at - then).as_secs_f64())
                });
            let start = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
            print(format_args!("{start}{}{}", Timestamp::now(), trend.unwrap_or_default()))?;
        }
        show(&group, json)?;
    }
}

fn total_lag(group: &GroupInfo) -> Option<u64> {
    group.positions.iter().map(|position| position.lag).sum()
}

impl GroupAt {
    async fn connect(self) -> Result<(SeaStreamer, String)> {
        let wrong = |message| Err(Error::new(ErrorKind::Config, message));
        let in_url = self.url.parse::<StreamUrl>()?.option::<String>("group")?;
        let name = match (self.name.or(self.flag), in_url) {
            (Some(given), Some(in_url)) if given != in_url => {
                return wrong("the URL names another group");
            }
            (Some(name), _) | (_, Some(name)) => name,
            (None, None) => return wrong("name the group after the URL"),
        };
        Ok((SeaStreamer::connect(&self.url).await?, name))
    }
}

fn show(group: &GroupInfo, json: bool) -> Result<()> {
    let GroupInfo { name, members, positions, .. } = group;
    let owner = |shard: &ShardId| {
        members.iter().find(|member| member.shards.contains(shard)).map(|member| &member.name)
    };
    let lag = total_lag(group);
    if json {
        let positions = positions.iter().map(|position| {
            let mut described = json!({
                "stream": position.shard.stream().as_str(),
                "shard": position.shard.index(),
                "next": position.next.to_string(),
                "lag": position.lag,
                "owner": owner(&position.shard),
            });
            position
                .held_bytes
                .into_iter()
                .for_each(|bytes| described["held_bytes"] = bytes.into());
            described
        });
        return print(json!({
            "group": name,
            "lag": lag,
            "members": members.iter().map(|member| &member.name).collect::<Vec<_>>(),
            "positions": positions.collect::<Vec<_>>(),
        }));
    }
    print_table(
        ["GROUP", "MEMBERS", "LAG"],
        [[name.clone(), members.len().to_string(), or_dash(lag)]],
    )?;
    print("")?;
    let rows = positions.iter().map(|position| {
        let shard = &position.shard;
        let (stream, index) = (shard.stream().to_string(), shard.index().to_string());
        [stream, index, position.next.to_string(), or_dash(position.lag), or_dash(owner(shard))]
    });
    print_table(["STREAM", "SHARD", "NEXT", "LAG", "OWNER"], rows)?;
    let held = positions.iter().filter_map(|it| Some((it.shard.stream(), it.held_bytes?)));
    let held =
        Vec::from_iter(held.map(|(table, bytes)| [table.to_string(), ByteSize(bytes).to_string()]));
    if !held.is_empty() {
        print("")?;
        print_table(["TABLE", "WAL HELD"], held)?;
    }
    if !members.is_empty() {
        print("")?;
        print_table(
            ["MEMBER", "SHARDS"],
            members.iter().map(|m| [m.name.clone(), m.shards.len().to_string()]),
        )?;
    }
    Ok(())
}
