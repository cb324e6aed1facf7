use std::{any::Any, sync::Arc};

use async_trait::async_trait;

use super::Message;
use crate::Result;

/// A source of messages, which is told of each one that is done with.
///
/// All methods take `&self`, because acknowledgements and commits go on while a receive waits.
#[async_trait]
pub trait Consumer: Send + Sync {
    /// What it gives.
    type Message: Message;

    /// Waits for a message, and returns from 1 to `max`; or `None` at the end of a finite input.
    ///
    /// # Errors
    /// A processor or a topology calls again after an error that [is retryable](crate::Error::is_retryable).
    /// It goes on after [`DataLoss`](crate::ErrorKind::DataLoss) too, and returns that at its end.
    /// Any other error ends it.
    ///
    /// # Cancel safety
    /// It must be safe: what a cancelled call has taken comes again, now or after a restart.
    async fn receive(&self, max: usize) -> Result<Option<Vec<Self::Message>>>;

    /// Marks one message as done with, and no other: they may come in any order. It does not block.
    fn ack(&self, message: &Self::Message);

    /// Stores what has been acknowledged. The default is for a source where `ack` does all.
    ///
    /// # Errors
    /// Acknowledged messages may be delivered again. One that is retryable is retried.
    async fn commit(&self) -> Result<()> {
        Ok(())
    }

    /// Asks it to end early, as at a shutdown. Returns whether it will: `receive` then gives what
    /// could not be read again, and `None`. The default declines, and the caller stops receiving.
    fn stop(&self) -> bool {
        false
    }

    /// Commits, and ends its use. By default it only commits.
    ///
    /// # Errors
    /// As for [`commit`](Self::commit).
    async fn close(&self) -> Result<()> {
        self.commit().await
    }

    /// The next message, or `None` at the end of a finite input.
    ///
    /// # Errors
    /// Those of [`receive`](Self::receive).
    async fn next(&self) -> Result<Option<Self::Message>> {
        loop {
            let Some(mut batch) = self.receive(1).await? else { return Ok(None) };
            match batch.len() {
                0 => tokio::task::yield_now().await,
                1 => return Ok(batch.pop()),
                count => {
                    let message = format!("asked for one message, the source gave {count}");
                    return Err(crate::Error::new(crate::ErrorKind::Backend, message));
                }
            }
        }
    }

    /// [`ack`](Self::ack) for each message.
    fn ack_all(&self, messages: &[Self::Message]) {
        messages.iter().for_each(|message| self.ack(message));
    }

    /// Hides its type, and that of its messages.
    fn into_dyn(self) -> DynConsumer
    where
        Self: Sized + 'static,
    {
        Box::new(Erased(self))
    }
}

macro_rules! through {
    ($($pointer:ident)*) => {$(
        #[async_trait]
        impl<C: Consumer + ?Sized> Consumer for $pointer<C> {
            type Message = C::Message;

            async fn receive(&self, max: usize) -> Result<Option<Vec<C::Message>>> {
                C::receive(self, max).await
            }

            fn ack(&self, message: &C::Message) {
                C::ack(self, message);
            }

            async fn commit(&self) -> Result<()> {
                C::commit(self).await
            }

            fn stop(&self) -> bool {
                C::stop(self)
            }

            async fn close(&self) -> Result<()> {
                C::close(self).await
            }
        }
    )*};
}

through!(Arc Box);

/// Any [`Consumer`]: see [`Consumer::into_dyn`].
pub type DynConsumer = Box<dyn Consumer<Message = Box<dyn Message>>>;

struct Erased<C>(C);

#[async_trait]
impl<C: Consumer> Consumer for Erased<C> {
    type Message = Box<dyn Message>;

    async fn receive(&self, max: usize) -> Result<Option<Vec<Self::Message>>> {
        let boxed = |message| Box::new(message) as Self::Message;
        Ok(self.0.receive(max).await?.map(|batch| batch.into_iter().map(boxed).collect()))
    }

    fn ack(&self, message: &Self::Message) {
        let message: &dyn Any = &**message;
        match message.downcast_ref() {
            Some(message) => self.0.ack(message),
            None => tracing::warn!("a consumer was asked to acknowledge another one's message"),
        }
    }

    async fn commit(&self) -> Result<()> {
        self.0.commit().await
    }

    fn stop(&self) -> bool {
        self.0.stop()
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}
