//! redis-rs, on a socket that we have dialled.

use std::{convert::Infallible, pin::pin};

use futures::{FutureExt, StreamExt, future::maybe_done, stream::FuturesOrdered};
use redis::{
    AsyncConnectionConfig, RedisConnectionInfo, RedisResult, Value, aio::MultiplexedConnection,
};
use tokio::{sync::Semaphore, task::coop::unconstrained};

use super::{requests::Requests, socket::Socket};
use crate::wire::Reply;

/// A client's buffers never shrink, so one that has carried more than this at once is replaced.
const LARGEST_BUFFER: usize = 4 << 20;

/// The client, and what has to be polled for it to work.
async fn attach(
    socket: &Socket,
    login: RedisConnectionInfo,
) -> RedisResult<(MultiplexedConnection, impl Future<Output = ()> + use<>)> {
    // The socket has a timeout that a long reply does not trip, and callers bound what is under way.
    let config = AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(Semaphore::MAX_PERMITS);
    // redis-rs ignores the replies to its name, and the first may be a full server's refusal.
    let login = login.set_skip_set_lib_name();
    let socket = socket.clone();
    let attached = MultiplexedConnection::new_with_config(&login, socket, config).await?;
    Ok((attached.0, attached.1.boxed()))
}

/// Logs in, and then runs `commands`. The socket is free afterwards.
pub(super) async fn greet(
    socket: &Socket,
    login: RedisConnectionInfo,
    commands: &redis::Pipeline,
) -> RedisResult<Vec<Value>> {
    let (mut client, driver) = attach(socket, login).await?;
    let mut replies = pin!(client.send_packed_commands(commands, 0, commands.len()));
    tokio::select! {
        biased;
        replies = &mut replies => return replies,
        () = driver => {}
    }
    replies.await
}

/// Ends when the socket is of no more use.
pub(super) async fn serve(socket: &Socket, requests: &mut Requests) -> Option<Infallible> {
    loop {
        let (client, driver) = attach(socket, RedisConnectionInfo::default()).await.ok()?;
        let (mut driver, mut awaited) = (pin!(driver), FuturesOrdered::new());
        let mut has_grown = false;
        while !(has_grown && awaited.is_empty()) {
            tokio::select! {
                biased;
                Some(request) = requests.next() => {
                    let (mut client, commands) = (client.clone(), request.commands);
                    has_grown |= size(&commands) > LARGEST_BUFFER;
                    let mut replies = Box::pin(maybe_done(async move {
                        client.send_packed_commands(&commands, 0, commands.len()).await
                    }));
                    // This poll queues the commands, and must not yield first, or later ones could pass.
                    _ = unconstrained(&mut replies).now_or_never();
                    awaited.push_back(async move {
                        replies.as_mut().await;
                        replies.as_mut().take_output()?.ok()
                    });
                }
                () = &mut driver => {
                    // The last replies may have come together with the end.
                    while let Some(replies) = unconstrained(awaited.next()).now_or_never()? {
                        requests.answer(replies?.into_iter().map(Reply::from));
                    }
                    return None;
                }
                Some(replies) = awaited.next() => {
                    requests.answer(replies?.into_iter().map(Reply::from));
                }
            }
        }
    }
}

fn size(commands: &redis::Pipeline) -> usize {
    let arguments = commands.cmd_iter().flat_map(redis::Cmd::args_iter);
    arguments
        .map(|argument| if let redis::Arg::Simple(bytes) = argument { bytes.len() } else { 0 })
        .sum()
}
