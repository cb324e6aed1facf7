//! Programs for tests to kill and freeze at moments that the command cannot be held at.
//!
//! `test-worker hold URL` prints a message's payload and keeps it unacknowledged until a line comes
//! on stdin. Then it acknowledges, commits, prints `committed`, and closes at the end of stdin.

use anyhow::{Context, bail};
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["hold", url] => hold(url).await,
        _ => bail!("unknown arguments"),
    }
}

async fn hold(url: &str) -> anyhow::Result<()> {
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    let mut consumer = sea_streamer::consumer(url).await?;
    println!("subscribed");
    let message = consumer.next().await?.context("no message")?;
    println!("{}", message.text()?);

    orders.next_line().await?;
    consumer.ack(&message);
    consumer.commit().await?;
    println!("committed");
    while orders.next_line().await?.is_some() {}
    Ok(consumer.close().await?)
}
