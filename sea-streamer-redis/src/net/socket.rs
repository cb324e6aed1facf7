//! A socket that redis-rs can borrow, and that knows how long the server has owed a reply in silence.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};

pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

/// It closes when the last clone is dropped. The end of the input is an error.
#[derive(Clone)]
pub(super) struct Socket(Arc<Mutex<State>>);

struct State {
    transport: Box<dyn Transport>,
    /// The server's last sign of life, while it owes a reply.
    heard: Option<Instant>,
    has_spoken: bool,
    /// The original of the first error, which redis-rs does not hand back.
    failure: Option<io::Error>,
}

impl State {
    fn hear(&mut self) {
        self.heard = self.heard.map(|_| Instant::now());
    }

    fn keep(&mut self, failure: io::Error) -> io::Error {
        self.failure.get_or_insert(failure).kind().into()
    }
}

impl Socket {
    pub(super) fn new(transport: Box<dyn Transport>) -> Self {
        Self(Arc::new(Mutex::new(State {
            transport,
            heard: None,
            has_spoken: false,
            failure: None,
        })))
    }

    pub(super) fn set_owes_a_reply(&self, owes: bool) {
        let heard = &mut self.0.lock().heard;
        *heard = owes.then(|| heard.unwrap_or_else(Instant::now));
    }

    /// Ready once a reply has been owed in silence for so long.
    pub(super) async fn silence(&self, patience: Duration) {
        let silent_for = || self.0.lock().heard.map_or(Duration::ZERO, |heard| heard.elapsed());
        while let Some(left) = patience.checked_sub(silent_for()) {
            tokio::time::sleep(left).await;
        }
    }

    /// Why it is of no more use. If it did not fail itself, what it carried made no sense.
    pub(super) fn failure(&self) -> io::Error {
        self.0.lock().failure.take().unwrap_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidData, "the answer is not in Redis's protocol")
        })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut state, before) = (self.0.lock(), buffer.filled().len());
        // A full or protected server says why unasked, and redis-rs would drop what answers no command.
        if !state.has_spoken {
            return Poll::Pending;
        }
        Poll::Ready(match ready!(Pin::new(&mut state.transport).poll_read(cx, buffer)) {
            Err(failure) => Err(state.keep(failure)),
            Ok(()) if buffer.filled().len() == before => {
                Err(state
                    .keep(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed it")))
            }
            Ok(()) => {
                state.hear();
                Ok(())
            }
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.lock();
        let written = ready!(Pin::new(&mut state.transport).poll_write(cx, bytes));
        if !std::mem::replace(&mut state.has_spoken, true) {
            cx.waker().wake_by_ref();
        }
        // A long command that is still being taken in is no silence, unlike a new one.
        if written.as_ref().is_ok_and(|&written| written < bytes.len()) {
            state.hear();
        }
        Poll::Ready(written.map_err(|failure| state.keep(failure)))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        Pin::new(&mut state.transport).poll_flush(cx).map_err(|failure| state.keep(failure))
    }

    /// Whoever has borrowed it may not end it.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
