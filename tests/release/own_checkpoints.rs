//! Keeps checkpoints of its own with the calls that the last release hides, as that release's processor and
//! conformance suite do. cargo-semver-checks passes over hidden items.

use sea_streamer::{ConsumerOptions, Result, SeaStreamer, Streamer, backend::Cursor};

#[tokio::main]
async fn main() -> Result<()> {
    let streamer = SeaStreamer::connect("memory://shop/orders").await?;
    let producer = sea_streamer::producer("memory://shop/orders").await?;
    for order in ["tea", "milk"] {
        producer.send(order).await?;
    }
    producer.close().await?;

    let mut consumer =
        streamer.url_consumer(ConsumerOptions::new().group("own").mirror(true)).await?;
    let first = consumer.next().await?.expect("a first message");
    consumer.next().await?;
    consumer.resume_at(first.shard_id(), Some(Cursor::after(&first)));
    assert_eq!(consumer.next().await?.expect("the second message again").text()?, "milk");
    consumer.hand_over(first.shard_id());
    consumer.close().await
}
