//! The socket that the client crate is given. Its event loop reads whenever it is polled, and must be
//! polled to write, so back-pressure has to be applied underneath it.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Context, Poll},
};

use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter, ReadBuf};

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// What a socket shares with the owner of its connection.
#[derive(Default)]
pub(crate) struct Flow {
    is_paused: AtomicBool,
    reader: AtomicWaker,
    /// Acknowledgements that have been handed to the client, and that it has not reported as sent.
    pub(crate) unsent_acks: AtomicUsize,
    /// The stream, once the client has dropped it.
    returned: Mutex<Option<BufWriter<Box<dyn Io>>>>,
}

impl Flow {
    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Ordering::SeqCst);
        if !is_paused {
            self.reader.wake();
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::SeqCst)
    }

    /// Waits for the broker to close its end, which shows that it has read all that was sent. Closing
    /// first, with input unread, would reset the connection, and the broker could miss the last packets.
    pub(crate) async fn await_close(&self) -> io::Result<()> {
        let Some(mut stream) = self.returned.lock().take() else { return Ok(()) };
        stream.flush().await?;
        match tokio::io::copy(&mut stream, &mut tokio::io::sink()).await {
            // Some brokers close without a word to the TLS layer.
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Ok(()),
        }
    }
}

pub(crate) struct Socket {
    stream: Option<BufWriter<Box<dyn Io>>>,
    flow: Arc<Flow>,
}

impl Socket {
    pub(crate) fn new(stream: Box<dyn Io>, flow: Arc<Flow>) -> Self {
        Self { stream: Some(BufWriter::new(stream)), flow }
    }

    /// What the client takes in place of dialling. It serves once.
    pub(crate) fn into_connector<O>(
        self,
    ) -> impl Fn(String, O) -> std::future::Ready<io::Result<Self>> {
        let socket = Mutex::new(Some(self));
        move |_, _| std::future::ready(socket.lock().take().ok_or_else(not_connected))
    }

    fn stream(&mut self) -> io::Result<Pin<&mut BufWriter<Box<dyn Io>>>> {
        self.stream.as_mut().map(Pin::new).ok_or_else(not_connected)
    }
}

fn not_connected() -> io::Error {
    io::ErrorKind::NotConnected.into()
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.flow.reader.register(cx.waker());
        if self.flow.is_paused() { Poll::Pending } else { self.stream()?.poll_read(cx, buffer) }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The client flushes after each acknowledgement. Only the last of a run is worth a system call.
        if self.flow.unsent_acks.load(Ordering::SeqCst) > 1 {
            return Poll::Ready(Ok(()));
        }
        self.stream()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(cx)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        *self.flow.returned.lock() = self.stream.take();
    }
}
