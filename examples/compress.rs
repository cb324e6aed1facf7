//! Decorators: a producer that compresses payloads, and a consumer that restores them, on any backend.
//!
//! `echo hello | cargo run --example compress -- --input stdio:///text --output sqlite://app.db/packed`
//!
//! `cargo run --example compress -- --restore --input 'sqlite://app.db/packed?until=end' --output stdio:///text`

use clap::Parser;
use miniz_oxide::{deflate::compress_to_vec_zlib, inflate::decompress_to_vec_zlib_with_limit};
use sea_streamer::{
    Delivery, Error, ErrorKind, Header, Processor, Record, Result, Sequence, StreamName, Timestamp,
    traits::{Consumer, Message, Producer, async_trait},
};

const LARGEST_PAYLOAD: usize = 16 << 20;

#[derive(Parser)]
struct Args {
    /// The stream to read
    #[arg(long)]
    input: String,
    /// The stream to write
    #[arg(long)]
    output: String,
    /// Restore the input, in place of compressing the output
    #[arg(long)]
    restore: bool,
}

struct Compressing<P>(P);

#[async_trait]
impl<P: Producer> Producer for Compressing<P> {
    async fn send_record(&self, record: Record) -> Result<Delivery> {
        let packed = record.payload().map(|payload| compress_to_vec_zlib(payload, 6));
        self.0.send_record(packed.into_iter().fold(record, Record::with_payload)).await
    }

    async fn flush(&self) -> Result<()> {
        self.0.flush().await
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

struct Restoring<C>(C);

/// It keeps the message as it was received, to acknowledge that.
struct Restored<M> {
    packed: M,
    payload: Option<Vec<u8>>,
}

#[async_trait]
impl<C: Consumer> Consumer for Restoring<C> {
    type Message = Restored<C::Message>;

    // One at a time, because a small message may grow large, and an error must take no other with it.
    async fn receive(&self, _max: usize) -> Result<Option<Vec<Self::Message>>> {
        let Some(packed) = self.0.next().await? else { return Ok(None) };
        let restore = |bytes| decompress_to_vec_zlib_with_limit(bytes, LARGEST_PAYLOAD);
        let payload = packed.payload().map(restore).transpose().map_err(|cause| {
            let problem = format!("cannot restore message {}: {cause}", packed.sequence());
            Error::new(ErrorKind::InvalidData, problem).with_stream(packed.stream())
        })?;
        Ok(Some(vec![Restored { packed, payload }]))
    }

    fn ack(&self, message: &Self::Message) {
        self.0.ack(&message.packed);
    }

    async fn commit(&self) -> Result<()> {
        self.0.commit().await
    }

    fn stop(&self) -> bool {
        self.0.stop()
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

impl<M: Message> Message for Restored<M> {
    fn payload(&self) -> Option<&[u8]> {
        self.payload.as_deref()
    }

    fn stream(&self) -> &StreamName {
        self.packed.stream()
    }

    fn shard(&self) -> u32 {
        self.packed.shard()
    }

    fn sequence(&self) -> Sequence {
        self.packed.sequence()
    }

    fn timestamp(&self) -> Timestamp {
        self.packed.timestamp()
    }

    fn key(&self) -> Option<&[u8]> {
        self.packed.key()
    }

    fn headers(&self) -> &[Header] {
        self.packed.headers()
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Args { input, output, restore } = Args::parse();
    let processor = match restore {
        false => Processor::new()
            .input(input)
            .output_to(Compressing(sea_streamer::producer(&output).await?)),
        true => Processor::new()
            .input_from(Restoring(sea_streamer::consumer(&input).await?))
            .output(output),
    };
    processor
        .run(async |message, out| {
            out.send(message);
            Ok(())
        })
        .await
        .map(drop)
}
