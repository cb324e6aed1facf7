//! Carries the requests whose replies have entries, and leaves those in the buffer that they arrive in.

use std::{collections::VecDeque, convert::Infallible, io};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    requests::{Request, Requests},
    socket::Socket,
};
use crate::wire::{Reply, Sieve};

const SMALLEST_BUFFER: usize = 32 << 10;
const SMALLEST_READ: usize = 4 << 10;
/// The most that is set aside for a reply on the strength of the one before.
const LARGEST_GUESS: usize = 2 << 20;

/// Ends when the socket is of no more use.
pub(super) async fn serve(mut reader: Socket, requests: &mut Requests) -> Option<Infallible> {
    let (mut writer, mut awaited) = (reader.clone(), VecDeque::new());
    let (mut unsent, mut is_flushed) = (Bytes::new(), true);
    let (mut received, mut last_reply) = (BytesMut::new(), 0);
    loop {
        if received.capacity() - received.len() < SMALLEST_READ {
            let guess = if awaited.is_empty() { 0 } else { last_reply + last_reply / 8 };
            received.reserve(SMALLEST_BUFFER.max(received.len()).max(guess));
        }
        let is_writing = !unsent.is_empty() || !is_flushed;
        tokio::select! {
            biased;
            Some(Request { commands, budget }) = requests.next(), if unsent.is_empty() => {
                awaited.push_back((Sieve::new(commands.len(), budget), commands.len()));
                (unsent, is_flushed) = (commands.get_packed_pipeline().into(), false);
                if received.is_empty() && last_reply > SMALLEST_BUFFER {
                    received.reserve(last_reply + last_reply / 8);
                }
            }
            written = write_some(&mut writer, &unsent), if is_writing => {
                is_flushed = unsent.is_empty();
                unsent.advance(written.ok()?);
            }
            read = reader.read_buf(&mut received) => {
                read.ok()?;
                while !received.is_empty() {
                    let (sieve, count) = awaited.front_mut()?;
                    let Some(replies) = sieve.take(&mut received).ok()? else { break };
                    last_reply = replies.len().min(LARGEST_GUESS);
                    requests.answer(Reply::each_of(replies, *count));
                    awaited.pop_front();
                }
            }
        }
    }
}

/// Flushes once there is nothing left to write, because TLS holds bytes back.
async fn write_some(writer: &mut Socket, bytes: &[u8]) -> io::Result<usize> {
    if bytes.is_empty() {
        return writer.flush().await.map(|()| 0);
    }
    match writer.write(bytes).await? {
        0 => Err(io::ErrorKind::WriteZero.into()),
        written => Ok(written),
    }
}
