use bytesize::ByteSize;
use sea_streamer::{
    Error, ErrorKind, Result, SeaStreamer, StreamUrl,
    topology::{StoreInfo, StoredState, StoredValue},
};
use serde_json::json;
use tokio::io::{BufReader, BufWriter};

use crate::{
    args::{StateAt, StateCommand},
    terminal::{print, print_table},
};

async fn open(StateAt { url, group }: StateAt) -> Result<StoredState> {
    let group = url.parse::<StreamUrl>()?.option("group")?.or(group);
    let group = group
        .ok_or_else(|| Error::new(ErrorKind::Config, "name the application with --group NAME"))?;
    Ok(StoredState::new(&SeaStreamer::connect(&url).await?, &group))
}

pub(crate) async fn run(command: StateCommand, json: bool) -> Result<()> {
    match command {
        StateCommand::List(at) => list(&open(at).await?.stores().await?, json),
        StateCommand::Get { at, store, key } => {
            let values = open(at).await?.get(&store, key.as_bytes()).await?;
            if values.is_empty() {
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("{store:?} has nothing for the key {key:?}"),
                ));
            }
            values.iter().try_for_each(|value| show(value, json))
        }
        StateCommand::Export(at) => {
            open(at).await?.export(BufWriter::new(tokio::io::stdout())).await
        }
        StateCommand::Import { at, new_input } => {
            open(at)
                .await?
                .import(BufReader::with_capacity(1 << 16, tokio::io::stdin()), new_input)
                .await
        }
    }
}

fn list(stores: &[StoreInfo], json: bool) -> Result<()> {
    if json {
        return stores.iter().try_for_each(|it| {
            print(json!({
                "store": it.name, "kind": it.kind, "version": it.version, "current": it.is_current,
                "tasks": it.tasks, "rows": it.rows, "bytes": it.bytes,
            }))
        });
    }
    let row = |it: &StoreInfo| {
        let kind = if it.is_current { it.kind.clone() } else { format!("{} (retired)", it.kind) };
        let [version, tasks, rows] =
            [it.version.into(), it.tasks.into(), it.rows].map(|n| n.to_string());
        [it.name.clone(), kind, version, tasks, rows, ByteSize(it.bytes).to_string()]
    };
    print_table(["STORE", "KIND", "VERSION", "TASKS", "ROWS", "SIZE"], stores.iter().map(row))
}

fn show(
    StoredValue { window, timestamp, version, json: value, .. }: &StoredValue,
    json: bool,
) -> Result<()> {
    match window {
        _ if json => print(format!(
            r#"{{"timestamp":{},"window":{},"version":{version},"value":{value}}}"#,
            json!(timestamp),
            json!(window)
        )),
        Some(window) => print(format!("{} {} {value}", window.start(), window.end())),
        None => print(value),
    }
}
