use std::{fmt, marker::PhantomData, ops::Deref, time::Duration};

use super::{Decoder, Encoder, decode, encode, outage::Outage};
use crate::{
    Consumer, Delivery, Error, IntoBytes, Message, Producer, Record, Result,
    runtime::retry::{Backoff, retry_for},
};

/// A [`Producer`] of values. It derefs to the producer, for `flush` and for plain records.
pub struct TypedProducer<T: ?Sized, C> {
    producer: Producer,
    codec: C,
    values: PhantomData<fn(&T)>,
}

impl Producer {
    /// Makes this a producer of values, as in `producer.typed::<Order, _>(Json)`.
    pub fn typed<T: ?Sized, C: Encoder<T>>(self, codec: C) -> TypedProducer<T, C> {
        TypedProducer { producer: self, codec, values: PhantomData }
    }
}

impl<T: ?Sized, C: Encoder<T>> TypedProducer<T, C> {
    /// The record for a value, to add to before it is sent.
    ///
    /// # Errors
    /// The value cannot be encoded, or the producer has no stream. A Schema Registry that is down is
    /// waited for, up to `delivery_timeout`.
    pub async fn encode(&self, value: &T) -> Result<Record> {
        let stream = self
            .producer
            .stream()
            .ok_or_else(|| Error::config("a typed producer needs a stream"))?;
        match encode(&self.codec, value, stream).await {
            Err(error) if Outage::is_behind(&error) => {
                let (patience, again) =
                    (self.producer.delivery_timeout(), || encode(&self.codec, value, stream));
                Box::pin(retry_for("encoding", patience, again)).await
            }
            encoded => encoded,
        }
    }

    /// [`Producer::send`] for a value.
    ///
    /// # Errors
    /// Those of [`encode`](Self::encode) and of `send`.
    ///
    /// # Cancel safety
    /// If cancelled, the value has not been queued.
    pub async fn send_value(&self, value: &T) -> Result<Delivery> {
        self.producer.send(self.encode(value).await?).await
    }

    /// [`send_value`](Self::send_value) with a key.
    ///
    /// # Errors
    /// As for `send_value`.
    ///
    /// # Cancel safety
    /// If cancelled, the value has not been queued.
    pub async fn send_keyed(&self, key: impl IntoBytes, value: &T) -> Result<Delivery> {
        self.producer.send(self.encode(value).await?.with_key(key)).await
    }

    /// See [`Producer::close`].
    ///
    /// # Errors
    /// As for that.
    ///
    /// # Cancel safety
    /// Cancelling is the same as dropping it.
    pub async fn close(self) -> Result<()> {
        self.producer.close().await
    }
}

/// A message with its decoded value. It derefs to the message, so it can be acknowledged even if it
/// did not decode.
#[derive(Clone, Debug)]
pub struct Typed<T> {
    message: Message,
    value: Result<Option<T>>,
}

impl<T> Typed<T> {
    /// The value; `None` for a tombstone.
    ///
    /// # Errors
    /// That of [`decode`].
    pub fn value(&self) -> Result<Option<&T>> {
        self.value.as_ref().map(Option::as_ref).map_err(Error::clone)
    }

    /// The message and the value, owned.
    pub fn into_parts(self) -> (Message, Result<Option<T>>) {
        (self.message, self.value)
    }
}

/// A [`Consumer`] of values. It derefs to the consumer, for `ack`, `seek` and the rest.
pub struct TypedConsumer<T, C> {
    consumer: Consumer,
    codec: C,
    /// Received and not yet returned, so that cancelling an asynchronous codec loses nothing.
    taken: Vec<Message>,
    values: PhantomData<fn() -> T>,
}

impl Consumer {
    /// Makes this a consumer of values, as in `consumer.typed::<Order, _>(Json)`.
    pub fn typed<T, C: Decoder<T>>(self, codec: C) -> TypedConsumer<T, C> {
        TypedConsumer { consumer: self, codec, taken: Vec::new(), values: PhantomData }
    }
}

impl<T, C: Decoder<T>> TypedConsumer<T, C> {
    /// See [`Consumer::next`].
    ///
    /// # Errors
    /// As for that. A payload that does not decode is an error of [`Typed::value`]. A Schema Registry
    /// that is down is waited for.
    ///
    /// # Cancel safety
    /// As for [`next_batch`](Self::next_batch).
    pub async fn next(&mut self) -> Result<Option<Typed<T>>> {
        Ok(self.next_batch(1, Duration::ZERO).await?.and_then(|mut batch| batch.pop()))
    }

    /// See [`Consumer::next_batch`].
    ///
    /// # Errors
    /// As for [`next`](Self::next).
    ///
    /// # Cancel safety
    /// Safe: messages that were being decoded come with the next call, even after a seek.
    pub async fn next_batch(
        &mut self,
        max: usize,
        linger: Duration,
    ) -> Result<Option<Vec<Typed<T>>>> {
        if self.taken.is_empty() {
            let Some(batch) = self.consumer.next_batch(max, linger).await? else { return Ok(None) };
            self.taken = batch;
        }
        let mut values = Vec::new();
        for message in self.taken.iter().take(max.max(1)) {
            let decoded = match decode(&self.codec, message).await {
                // Those before it need not wait.
                Err(error) if Outage::is_behind(&error) && !values.is_empty() => break,
                Err(error) if Outage::is_behind(&error) => {
                    let backoff = Backoff::new("decoding").reporting_to(self.consumer.health());
                    Box::pin(outlast(backoff, || decode(&self.codec, message))).await
                }
                decoded => decoded,
            };
            values.push(decoded);
        }
        let messages = self.taken.drain(..values.len());
        Ok(Some(messages.zip(values).map(|(message, value)| Typed { message, value }).collect()))
    }

    /// See [`Consumer::close`].
    ///
    /// # Errors
    /// As for that.
    ///
    /// # Cancel safety
    /// Cancelling is the same as dropping it.
    pub async fn close(self) -> Result<()> {
        self.consumer.close().await
    }
}

async fn outlast<T, F: Future<Output = Result<T>>>(
    mut backoff: Backoff,
    attempt: impl Fn() -> F,
) -> Result<T> {
    loop {
        match attempt().await {
            Err(error) if Outage::is_behind(&error) => backoff.pause_after(&error).await,
            result => return result,
        }
    }
}

impl<T: ?Sized, C> Deref for TypedProducer<T, C> {
    type Target = Producer;

    fn deref(&self) -> &Producer {
        &self.producer
    }
}

impl<T> Deref for Typed<T> {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl<T, C> Deref for TypedConsumer<T, C> {
    type Target = Consumer;

    fn deref(&self) -> &Consumer {
        &self.consumer
    }
}

impl<T: ?Sized, C: Clone> Clone for TypedProducer<T, C> {
    fn clone(&self) -> Self {
        Self { producer: self.producer.clone(), codec: self.codec.clone(), values: PhantomData }
    }
}

impl<T: ?Sized, C> fmt::Debug for TypedProducer<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedProducer").field(&self.producer).finish()
    }
}

impl<T, C> fmt::Debug for TypedConsumer<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedConsumer").field(&self.consumer).finish()
    }
}
