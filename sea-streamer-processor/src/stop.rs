use sea_streamer_types::{Error, ErrorKind, Result};
use tokio_util::sync::CancellationToken;

/// SIGINT and SIGTERM, or Ctrl-C where there are no signals, for a program that runs its own loop or
/// [its own shutdown](crate::Processor::shutdown_on).
#[derive(Debug)]
pub struct Signals {
    #[cfg(unix)]
    streams: [tokio::signal::unix::Signal; 2],
}

impl Signals {
    /// From now on, these signals no longer end the process by themselves.
    ///
    /// # Errors
    /// The system refuses.
    pub fn listen() -> Result<Self> {
        #[cfg(unix)]
        {
            use tokio::signal::unix::{SignalKind, signal};
            let failed = |cause: std::io::Error| {
                Error::new(ErrorKind::Backend, "cannot handle signals")
                    .with_source(cause.to_string())
            };
            let streams = [
                signal(SignalKind::interrupt()).map_err(failed)?,
                signal(SignalKind::terminate()).map_err(failed)?,
            ];
            Ok(Self { streams })
        }
        #[cfg(not(unix))]
        Ok(Self {})
    }

    /// Waits for the next signal. Cancel-safe.
    pub async fn next(&mut self) {
        #[cfg(unix)]
        {
            let [interrupt, terminate] = &mut self.streams;
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        }
        #[cfg(not(unix))]
        let _ = tokio::signal::ctrl_c().await;
    }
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
