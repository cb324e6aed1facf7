use std::time::Duration;

use futures::{Stream, StreamExt};
use sea_streamer_types::Result;
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

/// One request often comes as two signals: `timeout` signals its child and then the child's process group,
/// and a wrapper passes on the Ctrl-C that the terminal has sent to both. A busy machine draws them apart.
const ONE_REQUEST: Duration = Duration::from_millis(500);

/// SIGINT and SIGTERM, or Ctrl-C where there are no signals, for a program that runs its own loop or
/// [its own shutdown](crate::Processor::shutdown_on). Those within half a second of a first count as one.
#[derive(Debug)]
pub struct Signals {
    requests: mpsc::Receiver<()>,
    /// A task of its own sees when signals arrive, however seldom the program asks.
    _listener: AbortOnDropHandle<()>,
}

impl Signals {
    /// From now on, these signals no longer end the process by themselves.
    ///
    /// # Errors
    /// The system refuses.
    pub fn listen() -> Result<Self> {
        system_signals().map(Self::from_stream)
    }

    fn from_stream(signals: impl Stream<Item = ()> + Send + 'static) -> Self {
        let (sender, requests) = mpsc::channel(1);
        let listener = tokio::spawn(async move {
            let mut signals = std::pin::pin!(signals);
            while signals.next().await.is_some() && sender.send(()).await.is_ok() {
                let echoes = signals.as_mut().for_each(async |()| {});
                _ = tokio::time::timeout(ONE_REQUEST, echoes).await;
            }
        });
        Self { requests, _listener: AbortOnDropHandle::new(listener) }
    }

    /// Waits for the next signal. Cancel-safe.
    pub async fn next(&mut self) {
        if self.requests.recv().await.is_none() {
            std::future::pending().await
        }
    }
}

#[cfg(unix)]
fn system_signals() -> Result<impl Stream<Item = ()> + Send + 'static> {
    use sea_streamer_types::{Error, ErrorKind};
    use tokio::signal::unix::{SignalKind, signal};

    let listen =
        |kind| match signal(kind) {
            Ok(mut signal) => Ok(futures::stream::poll_fn(move |cx| signal.poll_recv(cx))),
            Err(cause) => Err(Error::new(ErrorKind::Backend, "cannot handle signals")
                .with_source(cause.to_string())),
        };
    Ok(futures::stream::select(listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?))
}

#[cfg(not(unix))]
fn system_signals() -> Result<impl Stream<Item = ()> + Send + 'static> {
    let next = |()| async { tokio::signal::ctrl_c().await.ok().map(|()| ((), ())) };
    Ok(futures::stream::unfold((), next).fuse())
}

/// Where requests to shut down come from.
pub(crate) enum Stop {
    Signals(Signals),
    /// `None` once it has been reported.
    Token(Option<CancellationToken>),
}

impl Stop {
    pub(crate) fn new(token: Option<CancellationToken>) -> Result<Self> {
        Ok(if token.is_some() { Self::Token(token) } else { Self::Signals(Signals::listen()?) })
    }

    /// Cancel-safe.
    pub(crate) async fn requested(&mut self) {
        match self {
            Self::Signals(signals) => signals.next().await,
            Self::Token(slot) => match slot {
                Some(token) => {
                    token.cancelled().await;
                    *slot = None;
                }
                None => std::future::pending().await,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    /// How many requests a program finds that first asks at `asks`, after signals at these milliseconds.
    async fn requests(times: &'static [u64], asks: u64) -> usize {
        let start = tokio::time::Instant::now();
        let at =
            move |millis: &u64| tokio::time::sleep_until(start + Duration::from_millis(*millis));
        let mut signals = Signals::from_stream(futures::stream::iter(times).then(at));
        sleep(Duration::from_millis(asks)).await;
        let mut count = 0;
        while timeout(Duration::from_secs(60), signals.next()).await.is_ok() {
            count += 1;
        }
        count
    }

    #[tokio::test(start_paused = true)]
    async fn signals_count_by_when_they_came_not_by_when_the_program_asks() {
        for asks in [0, 10_000] {
            assert_eq!(requests(&[0, 0, 100], asks).await, 1);
            assert_eq!(requests(&[0, 1, 2000, 2001], asks).await, 2);
            assert_eq!(requests(&[0, 200, 400, 600], asks).await, 2);
        }
    }
}
