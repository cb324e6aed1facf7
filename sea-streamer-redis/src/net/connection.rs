//! One socket, with any number of requests under way.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::{
    client,
    requests::{Answer, Request, Requests},
    sieving,
    socket::Socket,
};
use crate::wire::Reply;

const QUEUED_REQUESTS: usize = 64;

/// Who reads a connection's replies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Parser {
    RedisRs,
    Sieve,
}

impl Parser {
    pub(super) fn for_budget(budget: Option<usize>) -> Self {
        budget.map_or(Self::RedisRs, |_| Self::Sieve)
    }
}

/// It closes when the last clone, and the last future that awaits a reply, is dropped.
#[derive(Clone)]
pub(super) struct Connection {
    requests: mpsc::Sender<(Request, Answer)>,
    task: Arc<AbortOnDropHandle<()>>,
}

impl Connection {
    /// It breaks once the server has owed a reply in silence for `patience`, or `retired` is ready.
    pub(super) fn new(
        socket: Socket,
        parser: Parser,
        patience: Duration,
        retired: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (sender, inbox) = mpsc::channel(QUEUED_REQUESTS);
        let task = tokio::spawn(async move {
            let mut requests = Requests { inbox, awaited: VecDeque::new(), socket: socket.clone() };
            let serving = async {
                match parser {
                    Parser::RedisRs => client::serve(&socket, &mut requests).await,
                    Parser::Sieve => sieving::serve(socket.clone(), &mut requests).await,
                }
            };
            let cause = tokio::select! {
                biased;
                None = serving => socket.failure(),
                () = socket.silence(patience) => {
                    let words = format!("the server was silent for {patience:?}");
                    io::Error::new(io::ErrorKind::TimedOut, words)
                }
                () = retired => io::Error::other("the node is no longer a primary"),
            };
            requests.inbox.close();
            if let Some(answer) = requests.awaited.pop_front() {
                _ = answer.send(Err(cause));
            }
        });
        Self { requests: sender, task: Arc::new(AbortOnDropHandle::new(task)) }
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.requests.is_closed()
    }

    /// Queues commands behind all earlier ones. The second future gives a reply for each.
    pub(super) async fn send(
        &self,
        request: Request,
    ) -> impl Future<Output = io::Result<Vec<Reply>>> + Send + use<> {
        let (answer, answered) = oneshot::channel();
        _ = self.requests.send((request, answer)).await;
        let task = self.task.clone();
        async move {
            let _keeps_it_open = task;
            answered.await.unwrap_or_else(|_| Err(io::ErrorKind::BrokenPipe.into()))
        }
    }
}
