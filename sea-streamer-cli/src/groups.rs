use sea_streamer::{
    Error, ErrorKind, GroupInfo, Result, SeaStreamer, ShardId, StreamUrl, Streamer,
};
use serde_json::json;

use crate::{
    args::{GroupAt, GroupCommand},
    terminal::{or_dash, print, print_names, print_table},
};

pub(crate) async fn run(command: GroupCommand, json: bool) -> Result<()> {
    match command {
        GroupCommand::List { url } => {
            let groups = SeaStreamer::connect(&url).await?.list_groups().await?;
            print_names(&groups.iter().map(String::as_str).collect::<Vec<_>>(), json)
        }
        GroupCommand::Describe(group) => {
            let (streamer, name) = group.connect().await?;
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

fn show(GroupInfo { name, members, positions, .. }: &GroupInfo, json: bool) -> Result<()> {
    let owner = |shard: &ShardId| {
        members.iter().find(|member| member.shards.contains(shard)).map(|member| &member.name)
    };
    let lag: Option<u64> = positions.iter().map(|position| position.lag).sum();
    if json {
        let positions = positions.iter().map(|position| {
            json!({
                "stream": position.shard.stream().as_str(),
                "shard": position.shard.index(),
                "next": position.next.to_string(),
                "lag": position.lag,
                "owner": owner(&position.shard),
            })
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
    if !members.is_empty() {
        print("")?;
        print_table(
            ["MEMBER", "SHARDS"],
            members.iter().map(|m| [m.name.clone(), m.shards.len().to_string()]),
        )?;
    }
    Ok(())
}
