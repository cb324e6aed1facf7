use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use super::free_port;

/// Passes loopback connections on to a test's own server, and cuts them in the middle of replies.
#[derive(Debug)]
pub struct Proxy {
    port: u16,
    state: Arc<State>,
}

#[derive(Debug, Default)]
struct State {
    /// A connection is cut once this many bytes have come back through it.
    reply_limit: AtomicUsize,
    cuts_to_come: AtomicUsize,
    cuts: AtomicUsize,
    is_closed: AtomicBool,
}

impl Proxy {
    /// A proxy for the server on this loopback port.
    pub fn to(server_port: u16) -> Self {
        Self::between(free_port(), server_port)
    }

    pub(super) fn between(port: u16, server_port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).expect("a port");
        let state = Arc::new(State { reply_limit: usize::MAX.into(), ..State::default() });
        let shared = state.clone();
        std::thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst))
            {
                _ = shared.clone().connect(client, server_port);
            }
        });
        Self { port, state }
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// From now on, cuts each connection once so many bytes have come back through it.
    pub fn cut_replies_after(&self, bytes: usize) {
        self.state.reply_limit.store(bytes, SeqCst);
    }

    /// Cuts the connections of the next so many replies, when half of each has passed.
    pub fn cut_next_replies(&self, count: usize) {
        self.state.cuts_to_come.store(count, SeqCst);
    }

    /// How many connections it has cut.
    pub fn cuts(&self) -> usize {
        self.state.cuts.load(SeqCst)
    }
}

impl State {
    fn connect(self: Arc<Self>, client: TcpStream, server_port: u16) -> std::io::Result<()> {
        let server = TcpStream::connect(("127.0.0.1", server_port))?;
        [&client, &server].iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let (mut requests, mut upstream) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || {
            _ = std::io::copy(&mut requests, &mut upstream);
            _ = upstream.shutdown(Shutdown::Write);
        });
        std::thread::spawn(move || self.pass_replies(server, client));
        Ok(())
    }

    fn pass_replies(&self, mut server: TcpStream, mut client: TcpStream) {
        let (mut buffer, mut passed) = (vec![0; 32 << 10], 0);
        while let Ok(count @ 1..) = server.read(&mut buffer) {
            passed += count;
            let is_due =
                self.cuts_to_come.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
            if is_due || passed > self.reply_limit.load(SeqCst) {
                _ = client.write_all(&buffer[..count / 2]);
                self.cuts.fetch_add(1, SeqCst);
                break;
            }
            if client.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        _ = client.shutdown(Shutdown::Both);
        // The server still gets, late, whatever the client had sent.
        _ = std::io::copy(&mut server, &mut std::io::sink());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
