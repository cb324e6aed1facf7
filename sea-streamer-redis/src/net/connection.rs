//! One socket, with any number of requests under way.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::{client, sieving, socket::Socket};
use crate::wire::{Pipeline, Reply};

const QUEUED_REQUESTS: usize = 64;

type Answer = oneshot::Sender<io::Result<Vec<Reply>>>;

/// Who reads a connection's replies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Parser {
    RedisRs,
    Sieve,
}

/// One command or more.
pub(super) struct Request {
    pub(super) commands: Arc<redis::Pipeline>,
    /// As in a [`Pipeline`].
    pub(super) budget: Option<usize>,
}

impl Parser {
    pub(super) fn for_budget(budget: Option<usize>) -> Self {
        budget.map_or(Self::RedisRs, |_| Self::Sieve)
    }
}

impl From<&Pipeline> for Request {
    fn from(pipeline: &Pipeline) -> Self {
        Self { commands: Arc::new(pipeline.commands.clone()), budget: pipeline.budget }
    }
}

/// The requests as a connection's task sees them: it takes each, and answers them in order.
pub(super) struct Requests {
    inbox: mpsc::Receiver<(Request, Answer)>,
    awaited: VecDeque<Answer>,
    socket: Socket,
}

impl Requests {
    /// It may be cancelled.
    pub(super) async fn next(&mut self) -> Option<Request> {
        let (request, answer) = self.inbox.recv().await?;
        self.awaited.push_back(answer);
        self.socket.set_owes_a_reply(true);
        Some(request)
    }

    pub(super) fn answer(&mut self, replies: impl Iterator<Item = Reply>) {
        if let Some(answer) = self.awaited.pop_front() {
            _ = answer.send(Ok(replies.collect()));
        }
        self.socket.set_owes_a_reply(!self.awaited.is_empty());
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
