//! The three shapes of handler, as one.

use std::marker::PhantomData;

use sea_streamer_types::{
    Message,
    codec::{Decoder, decode},
};

use crate::{Emitter, Failure};

pub(crate) trait Handler {
    async fn call(&self, messages: &[Message], out: &mut Emitter) -> Result<(), Failure>;
}

pub(crate) struct PerBatch<F>(pub(crate) F);

impl<F: AsyncFn(&[Message], &mut Emitter) -> Result<(), Failure>> Handler for PerBatch<F> {
    async fn call(&self, messages: &[Message], out: &mut Emitter) -> Result<(), Failure> {
        (self.0)(messages, out).await
    }
}

pub(crate) struct PerMessage<F>(pub(crate) F);

impl<F: AsyncFn(&Message, &mut Emitter) -> Result<(), Failure>> Handler for PerMessage<F> {
    async fn call(&self, messages: &[Message], out: &mut Emitter) -> Result<(), Failure> {
        for message in messages {
            (self.0)(message, out).await?;
        }
        Ok(())
    }
}

pub(crate) struct PerValue<T, C, F>(pub(crate) C, pub(crate) F, pub(crate) PhantomData<fn() -> T>);

impl<T, C, F> Handler for PerValue<T, C, F>
where
    C: Decoder<T>,
    F: AsyncFn(Option<T>, &Message, &mut Emitter) -> Result<(), Failure>,
{
    async fn call(&self, messages: &[Message], out: &mut Emitter) -> Result<(), Failure> {
        for message in messages {
            (self.1)(decode(&self.0, message).await?, message, out).await?;
        }
        Ok(())
    }
}
