//! Shouts each line of stdin. With another backend's feature, any of its URLs can stand here.

use sea_streamer::Processor;

#[tokio::main(flavor = "current_thread")]
async fn main() -> sea_streamer::Result<()> {
    let processor = Processor::new().input("stdio:///in").output("stdio:///out");
    let shouting = processor.run(async |message, out| {
        out.send(message.text()?.to_uppercase());
        Ok(())
    });
    shouting.await.map(drop)
}
