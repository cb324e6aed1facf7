use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;

use crate::{Delivery, Record, Result};

/// A sink for records, which keeps their order.
///
/// A processor or a topology acknowledges input only when `flush` and the deliveries of its output
/// have all succeeded. After an error that [is retryable](crate::Error::is_retryable), it sends again
/// what has not been confirmed in that way.
#[async_trait]
pub trait Producer: Send + Sync {
    /// Takes a record, which is then written whether or not its [`Delivery`] is awaited.
    ///
    /// # Errors
    /// The record was not taken.
    async fn send_record(&self, record: Record) -> Result<Delivery>;

    /// Waits until everything that was taken is durable.
    ///
    /// # Errors
    /// Something may not be, and no delivery has said so.
    async fn flush(&self) -> Result<()>;

    /// Flushes, and ends its use. By default it only flushes.
    ///
    /// # Errors
    /// As for [`flush`](Self::flush).
    async fn close(&self) -> Result<()> {
        self.flush().await
    }

    /// [`send_record`](Self::send_record) for text, bytes or a message.
    fn send(&self, record: impl Into<Record>) -> BoxFuture<'_, Result<Delivery>>
    where
        Self: Sized,
    {
        self.send_record(record.into())
    }

    /// Hides its type.
    fn into_dyn(self) -> DynProducer
    where
        Self: Sized + 'static,
    {
        Box::new(self)
    }
}

macro_rules! through {
    ($($pointer:ident)*) => {$(
        #[async_trait]
        impl<P: Producer + ?Sized> Producer for $pointer<P> {
            async fn send_record(&self, record: Record) -> Result<Delivery> {
                P::send_record(self, record).await
            }

            async fn flush(&self) -> Result<()> {
                P::flush(self).await
            }

            async fn close(&self) -> Result<()> {
                P::close(self).await
            }
        }
    )*};
}

through!(Arc Box);

/// Any [`Producer`].
pub type DynProducer = Box<dyn Producer>;
