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
        let next = self.0.lock().await.next_entry().await.map_err(io)?;
        let Some(path) = next.map(|file| file.path()) else { return Ok(None) };
        let file = Record::new(fs::read(&path).await.map_err(io)?);
        let file = file.with_key(path.display().to_string());
        Ok(Some(vec![Message::new(ShardId::new("spool", 0), 0.into(), Timestamp::now(), file)]))
    }

    fn ack(&self, file: &Message) {
        self.1.lock().unwrap().push(String::from_utf8_lossy(file.key().unwrap()).into());
    }

    async fn commit(&self) -> Result<()> {
        let done = std::mem::take(&mut *self.1.lock().unwrap());
        futures::future::try_join_all(done.iter().map(fs::remove_file)).await.map(drop).map_err(io)
    }
}

fn io(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Backend, "cannot use the spool").with_source(cause)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let argument = |place| std::env::args().nth(place).ok_or("give a directory and a URL");
    let spool = Spool(fs::read_dir(argument(1)?).await?.into(), Default::default());
    let relay = async |file: &Message, out: &mut Emitter| {
        out.send(file);
        Ok(())
    };
    Processor::new().input_from(spool).output(argument(2)?).run(relay).await?;
    Ok(())
}
