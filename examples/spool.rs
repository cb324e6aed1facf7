//! A source of your own: each file in a directory is a message, and is deleted once it is relayed.
//!
//! `cargo run --example spool -- DIRECTORY stdio:///files`

use sea_streamer::{traits::async_trait, *};
use tokio::{fs, sync::Mutex};

struct Spool(Mutex<fs::ReadDir>, std::sync::Mutex<Vec<String>>);

#[async_trait]
impl traits::Consumer for Spool {
    type Message = Message;

    async fn receive(&self, _max: usize) -> Result<Option<Vec<Message>>> {
        let Some(file) = self.0.lock().await.next_entry().await.map_err(io)? else {
            return Ok(None);
        };
        let record = Record::new(fs::read(file.path()).await.map_err(io)?);
        let record = record.with_key(file.path().display().to_string());
        Ok(Some(vec![Message::new(ShardId::new("spool", 0), 0.into(), Timestamp::now(), record)]))
    }

    fn ack(&self, message: &Message) {
        self.1.lock().unwrap().push(String::from_utf8_lossy(message.key().unwrap()).into());
    }

    async fn commit(&self) -> Result<()> {
        let done = std::mem::take(&mut *self.1.lock().unwrap());
        for path in done {
            fs::remove_file(path).await.map_err(io)?;
        }
        Ok(())
    }
}

fn io(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Backend, "cannot use the spool").with_source(cause)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, directory, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a directory and a URL".into());
    };
    let spool = Spool(fs::read_dir(directory).await?.into(), Default::default());
    let processor = Processor::new().input_from(spool).output(output);
    processor.run(async |file, out| Ok(out.send(file))).await?;
    Ok(())
}
