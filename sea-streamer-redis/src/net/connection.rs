//! One socket, with any number of requests under way.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{mpsc, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::wire::Sieve;

const QUEUED_REQUESTS: usize = 64;
const SMALLEST_BUFFER: usize = 32 << 10;
const SMALLEST_READ: usize = 4 << 10;
/// The most that is set aside for a reply on the strength of the one before.
const LARGEST_GUESS: usize = 2 << 20;

type Answer = oneshot::Sender<io::Result<Bytes>>;

/// It closes when the last clone, and the last future that awaits a reply, is dropped.
#[derive(Clone)]
pub(super) struct Connection {
    requests: mpsc::Sender<(Bytes, Sieve, Answer)>,
    task: Arc<AbortOnDropHandle<()>>,
}

impl Connection {
    /// It breaks once the server has owed a reply in silence for `patience`, or `retired` is ready.
    pub(super) fn new(
        socket: impl AsyncRead + AsyncWrite + Send + 'static,
        patience: Duration,
        retired: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (requests, mut inbox) = mpsc::channel(QUEUED_REQUESTS);
        let task = tokio::spawn(async move {
            let mut awaited = VecDeque::new();
            let cause = tokio::select! {
                biased;
                Err(cause) = serve(socket, patience, &mut inbox, &mut awaited) => cause,
                () = retired => io::Error::other("the node is no longer a primary"),
            };
            inbox.close();
            if let Some((_, answer)) = awaited.pop_front() {
                _ = answer.send(Err(cause));
            }
        });
        Self { requests, task: Arc::new(AbortOnDropHandle::new(task)) }
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.requests.is_closed()
    }

    /// Queues commands behind all earlier ones. The second future gives the bytes of their replies.
    pub(super) async fn send(
        &self,
        commands: Bytes,
        replies: Sieve,
    ) -> impl Future<Output = io::Result<Bytes>> + Send + use<> {
        let (answer, answered) = oneshot::channel();
        _ = self.requests.send((commands, replies, answer)).await;
        let task = self.task.clone();
        async move {
            let _keeps_it_open = task;
            answered.await.unwrap_or_else(|_| Err(io::ErrorKind::BrokenPipe.into()))
        }
    }
}

async fn serve(
    socket: impl AsyncRead + AsyncWrite,
    patience: Duration,
    inbox: &mut mpsc::Receiver<(Bytes, Sieve, Answer)>,
    awaited: &mut VecDeque<(Sieve, Answer)>,
) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let (mut unsent, mut is_flushed) = (Bytes::new(), true);
    let (mut received, mut last_reply) = (BytesMut::new(), 0);
    let mut heard = Instant::now();
    let mut silence = std::pin::pin!(tokio::time::sleep(patience));
    loop {
        if received.capacity() - received.len() < SMALLEST_READ {
            let guess = if awaited.is_empty() { 0 } else { last_reply + last_reply / 8 };
            received.reserve(SMALLEST_BUFFER.max(received.len()).max(guess));
        }
        let is_writing = !unsent.is_empty() || !is_flushed;
        tokio::select! {
            biased;
            Some((commands, replies, answer)) = inbox.recv(), if unsent.is_empty() => {
                if awaited.is_empty() {
                    heard = Instant::now();
                }
                awaited.push_back((replies, answer));
                (unsent, is_flushed) = (commands, false);
                if received.is_empty() && last_reply > SMALLEST_BUFFER {
                    received.reserve(last_reply + last_reply / 8);
                }
            }
            written = write_some(&mut writer, &unsent), if is_writing => {
                is_flushed = unsent.is_empty();
                unsent.advance(written?);
                // A long command that is still being taken in is no silence, unlike a new one.
                if !unsent.is_empty() {
                    heard = Instant::now();
                }
            }
            read = reader.read_buf(&mut received) => {
                if read? == 0 {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed it"));
                }
                heard = Instant::now();
                while !received.is_empty() {
                    let (sieve, _) = awaited.front_mut().ok_or_else(not_redis)?;
                    let Some(replies) = sieve.take(&mut received).map_err(|_| not_redis())? else { break };
                    last_reply = replies.len().min(LARGEST_GUESS);
                    if let Some((_, answer)) = awaited.pop_front() {
                        _ = answer.send(Ok(replies));
                    }
                }
            }
            () = &mut silence, if !awaited.is_empty() => {
                if heard.elapsed() >= patience {
                    let words = format!("the server was silent for {patience:?}");
                    return Err(io::Error::new(io::ErrorKind::TimedOut, words));
                }
                silence.as_mut().reset(heard + patience);
            }
        }
    }
}

/// Flushes once there is nothing left to write, because TLS holds bytes back.
async fn write_some(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<usize> {
    if bytes.is_empty() {
        return writer.flush().await.map(|()| 0);
    }
    match writer.write(bytes).await? {
        0 => Err(io::ErrorKind::WriteZero.into()),
        written => Ok(written),
    }
}

fn not_redis() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the answer is not in Redis's protocol")
}
