//! A function that names only the traits. It runs on any backend, and its test on a mock.
//!
//! `echo hello | cargo run --example mocked -- --input stdio:///in --output stdio:///out`
//!
//! `cargo test --example mocked`

use clap::Parser;
use sea_streamer::{
    Result,
    traits::{Consumer, Message, Producer},
};

#[derive(Parser)]
struct Args {
    /// The stream to read
    #[arg(long)]
    input: String,
    /// The stream to write
    #[arg(long)]
    output: String,
}

async fn shout(input: &impl Consumer, output: &impl Producer) -> Result<()> {
    while let Some(batch) = input.receive(1000).await? {
        for message in &batch {
            output.send(message.text()?.to_uppercase()).await?;
        }
        output.flush().await?;
        input.ack_all(&batch);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let args = Args::parse();
    let input = sea_streamer::consumer(&args.input).await?;
    let output = sea_streamer::producer(&args.output).await?;
    shout(&input, &output).await?;
    output.close().await.and(input.close().await)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use sea_streamer::{
        Delivery, Error, ErrorKind, Record,
        traits::{async_trait, from_stream},
    };

    use super::*;

    #[derive(Default)]
    struct Mock {
        sent: Mutex<Vec<Record>>,
        is_full: bool,
    }

    #[async_trait]
    impl Producer for Mock {
        async fn send_record(&self, record: Record) -> Result<Delivery> {
            self.sent.lock().unwrap().push(record);
            Ok(Delivery::done())
        }

        async fn flush(&self) -> Result<()> {
            if self.is_full { Err(Error::new(ErrorKind::Backend, "full")) } else { Ok(()) }
        }
    }

    fn orders() -> impl Consumer {
        from_stream("orders", futures::stream::iter(["tea", "coffee"]))
    }

    #[tokio::test]
    async fn it_shouts() {
        let output = Mock::default();
        shout(&orders(), &output).await.unwrap();
        assert_eq!(*output.sent.lock().unwrap(), ["TEA", "COFFEE"].map(Record::new));
    }

    #[tokio::test]
    async fn it_stops_when_the_output_fails() {
        let output = Mock { is_full: true, ..Mock::default() };
        assert_eq!(shout(&orders(), &output).await.unwrap_err().kind(), ErrorKind::Backend);
    }
}
