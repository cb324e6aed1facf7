use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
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
    delay_micros: AtomicU64,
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

    /// Holds back the replies on new connections for this long, as a distant network does, and cuts none.
    #[doc(hidden)]
    pub fn delay_replies(&self, delay: Duration) {
        self.state.delay_micros.store(delay.as_micros() as u64, SeqCst);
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
        std::thread::spawn(move || match self.delay_micros.load(SeqCst) {
            0 => self.pass_replies(server, client),
            micros => pass_late(server, client, Duration::from_micros(micros)),
        });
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

fn pass_late(mut server: TcpStream, mut client: TcpStream, delay: Duration) {
    // Up to 256 MiB are on their way.
    let (sender, underway) = mpsc::sync_channel::<(Instant, Vec<u8>)>(4096);
    std::thread::spawn(move || {
        _ = underway.into_iter().try_for_each(|(due, bytes)| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            client.write_all(&bytes)
        });
        _ = client.shutdown(Shutdown::Both);
    });
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = server.read(&mut buffer)
        && sender.send((Instant::now() + delay, buffer[..count].to_vec())).is_ok()
    {}
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
