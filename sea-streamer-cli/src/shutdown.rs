//! The two ways in which the command is told to stop: a signal, and a reader that has gone.

use std::time::Duration;

use sea_streamer::{
    CancellationToken, Consumer, Error, ErrorKind, Message, Result, Signals, StreamUrl,
};

/// Longer than a producer's and a consumer's own deadlines, which give the better report.
const GRACE: Duration = Duration::from_secs(65);

#[derive(Clone)]
pub(crate) struct Shutdown(pub(crate) CancellationToken);

impl Shutdown {
    /// From now on, a first SIGINT or SIGTERM asks for a clean stop, and a second ends the process.
    pub(crate) fn on_signal() -> Result<Self> {
        let mut signals = Signals::listen()?;
        let token = CancellationToken::new();
        let shutdown = Self(token.clone());
        tokio::spawn(async move {
            signals.next().await;
            token.cancel();
            let code =
                if tokio::time::timeout(GRACE, signals.next()).await.is_ok() { 130 } else { 1 };
            let message = "stopped before everything was flushed; messages may be lost";
            crate::terminal::report(&Error::new(ErrorKind::OutcomeUnknown, message));
            std::process::exit(code);
        });
        Ok(shutdown)
    }

    /// [`on_signal`](Self::on_signal) for a command that writes to the URL `target`.
    pub(crate) fn when_writing_to(target: &str) -> Result<Self> {
        let shutdown = Self::on_signal()?;
        if is_stdio(target)? {
            shutdown.watch_stdout();
        }
        Ok(shutdown)
    }

    /// Also stops when stdout's reader goes, which otherwise shows only at the next write.
    pub(crate) fn watch_stdout(&self) {
        #[cfg(unix)]
        {
            use rustix::event::{PollFd, PollFlags, poll};
            let token = self.0.clone();
            std::thread::spawn(move || {
                let stdout = std::io::stdout();
                let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
                while poll(&mut watched, None) == Err(rustix::io::Errno::INTR) {}
                if watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP) {
                    token.cancel();
                }
            });
        }
    }

    /// The next batch; `None` at the end of input or after a stop. A reported loss is counted in
    /// `losses`, and reading goes on.
    pub(crate) async fn next_batch(
        &self,
        consumer: &mut Consumer,
        max: usize,
        losses: &mut Losses,
    ) -> Result<Option<Vec<Message>>> {
        loop {
            let next =
                match self.0.run_until_cancelled(consumer.next_batch(max, Duration::ZERO)).await {
                    Some(next) => next,
                    None => {
                        consumer.stop();
                        consumer.next_batch(max, Duration::ZERO).await
                    }
                };
            match next {
                Err(error) if error.kind() == ErrorKind::DataLoss => {
                    crate::terminal::report(&error);
                    losses.0 += 1;
                }
                next => return next,
            }
        }
    }
}

pub(crate) fn is_stdio(url: &str) -> Result<bool> {
    Ok(url.parse::<StreamUrl>()?.scheme() == "stdio")
}

#[derive(Default)]
pub(crate) struct Losses(u64);

impl Losses {
    pub(crate) fn check(&self) -> Result<()> {
        match self.0 {
            0 => Ok(()),
            gaps => Err(Error::new(
                ErrorKind::DataLoss,
                format!("messages were lost in {gaps} place(s), as reported above"),
            )),
        }
    }
}
