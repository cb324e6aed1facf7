//! What makes a backend's own producer, consumer and message out of the shared structs.

/// Has `$wrapper` dereference to, and convert into, the `$inner` in its `$field`.
#[doc(hidden)]
#[macro_export]
macro_rules! wraps {
    ($wrapper:ty, $field:tt: $inner:ty) => {
        impl ::std::ops::Deref for $wrapper {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.$field
            }
        }

        impl ::std::ops::DerefMut for $wrapper {
            fn deref_mut(&mut self) -> &mut $inner {
                &mut self.$field
            }
        }

        impl From<$wrapper> for $inner {
            fn from(wrapper: $wrapper) -> Self {
                wrapper.$field
            }
        }
    };
}

/// Implements the traits for three types that each [`wraps`] a shared struct. `$wrap` is given the
/// consumer and a shared message.
#[doc(hidden)]
#[macro_export]
macro_rules! implement_traits {
    ($producer:ty, $consumer:ty, $message:ident) => {
        impl $message {
            /// For a message that this backend's own consumer has received.
            #[doc(hidden)]
            pub fn from_shared(message: $crate::Message) -> Self {
                Self(message)
            }
        }

        $crate::implement_traits!($producer, $consumer, $message, |_, message| $message(message));
    };
    ($producer:ty, $consumer:ty, $message:ty, $wrap:expr) => {
        impl $producer {
            /// Flushes, and ends the connection with the last clone, as the shared producer does.
            ///
            /// # Errors
            /// A message has failed, or was not confirmed within `close_timeout`.
            pub async fn close(self) -> $crate::Result<()> {
                $crate::Producer::from(self).close().await
            }
        }

        #[$crate::traits::async_trait]
        impl $crate::traits::Producer for $producer {
            async fn send_record(
                &self,
                record: $crate::Record,
            ) -> $crate::Result<$crate::Delivery> {
                $crate::Producer::send(self, record).await
            }

            async fn flush(&self) -> $crate::Result<()> {
                $crate::Producer::flush(self).await
            }

            async fn close(&self) -> $crate::Result<()> {
                <$crate::Producer as $crate::traits::Producer>::close(self).await
            }
        }

        impl $consumer {
            /// The next message, or `None` at the end of a finite input. Cancel-safe.
            ///
            /// # Errors
            /// Those of the shared consumer.
            pub async fn next(&mut self) -> $crate::Result<Option<$message>> {
                let message = $crate::Consumer::next(self).await?;
                Ok(message.map(|message| $wrap(&*self, message)))
            }

            /// From 1 to `max` messages, waiting up to `linger` after the first. Cancel-safe.
            ///
            /// # Errors
            /// Those of the shared consumer.
            pub async fn next_batch(
                &mut self,
                max: usize,
                linger: ::std::time::Duration,
            ) -> $crate::Result<Option<Vec<$message>>> {
                let batch = $crate::Consumer::next_batch(self, max, linger).await?;
                Ok(self.wrap_all(batch))
            }

            /// Marks each message as done with.
            pub fn ack_all<'a>(&self, messages: impl IntoIterator<Item = &'a $message>) {
                $crate::Consumer::ack_all(self, messages.into_iter().map(|message| &**message));
            }

            /// Commits what has been acknowledged, and leaves the group.
            ///
            /// # Errors
            /// The commit failed, so acknowledged messages may be delivered again.
            pub async fn close(self) -> $crate::Result<()> {
                $crate::Consumer::from(self).close().await
            }

            fn wrap_all(&self, batch: Option<Vec<$crate::Message>>) -> Option<Vec<$message>> {
                Some(batch?.into_iter().map(|message| $wrap(self, message)).collect())
            }
        }

        #[$crate::traits::async_trait]
        impl $crate::traits::Consumer for $consumer {
            type Message = $message;

            async fn receive(&self, max: usize) -> $crate::Result<Option<Vec<$message>>> {
                let batch = <$crate::Consumer as $crate::traits::Consumer>::receive(self, max);
                Ok(self.wrap_all(batch.await?))
            }

            fn ack(&self, message: &$message) {
                $crate::Consumer::ack(self, message);
            }

            fn ack_all(&self, messages: &[$message]) {
                <$consumer>::ack_all(self, messages);
            }

            async fn commit(&self) -> $crate::Result<()> {
                $crate::Consumer::commit(self).await
            }

            fn stop(&self) -> bool {
                <$crate::Consumer as $crate::traits::Consumer>::stop(self)
            }

            async fn close(&self) -> $crate::Result<()> {
                <$crate::Consumer as $crate::traits::Consumer>::close(self).await
            }
        }

        $crate::message_like!($message, $crate::Message, |self| self, $crate::Message::clone);

        impl From<$message> for $crate::Record {
            fn from(message: $message) -> Self {
                $crate::Message::from(message).into()
            }
        }

        impl From<&$message> for $crate::Record {
            fn from(message: &$message) -> Self {
                Self::from(&**message)
            }
        }
    };
}
