//! The requests that wait for a connection.

use std::{collections::VecDeque, io, sync::Arc};

use tokio::sync::{mpsc, oneshot};

use super::socket::Socket;
use crate::wire::{Pipeline, Reply};

pub(super) type Answer = oneshot::Sender<io::Result<Vec<Reply>>>;

/// One command or more.
pub(super) struct Request {
    pub(super) commands: Arc<redis::Pipeline>,
    /// As in a [`Pipeline`].
    pub(super) budget: Option<usize>,
}

impl From<&Pipeline> for Request {
    fn from(pipeline: &Pipeline) -> Self {
        Self { commands: Arc::new(pipeline.commands.clone()), budget: pipeline.budget }
    }
}

/// The requests as a connection's task sees them: it takes each, and answers them in order.
pub(super) struct Requests {
    pub(super) inbox: mpsc::Receiver<(Request, Answer)>,
    pub(super) awaited: VecDeque<Answer>,
    pub(super) socket: Socket,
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
