use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

/// Passes loopback connections on to a test's own server, and cuts them in the middle of replies.
pub(crate) struct Proxy {
    pub(crate) port: u16,
    state: Arc<State>,
}

struct State {
    /// A connection is cut once this many bytes have come back through it.
    reply_limit: AtomicUsize,
    cuts: AtomicUsize,
    is_closed: AtomicBool,
}

impl Proxy {
    pub(crate) fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(State {
            reply_limit: usize::MAX.into(),
            cuts: 0.into(),
            is_closed: false.into(),
        });
        let shared = state.clone();
        std::thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst))
            {
                let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { continue };
                let (mut requests, mut upstream) =
                    (client.try_clone().unwrap(), server.try_clone().unwrap());
                std::thread::spawn(move || {
                    _ = std::io::copy(&mut requests, &mut upstream);
                    _ = upstream.shutdown(Shutdown::Write);
                });
                let shared = shared.clone();
                std::thread::spawn(move || shared.pass_replies(server, client));
            }
        });
        Self { port, state }
    }

    pub(crate) fn cut_replies_after(&self, bytes: usize) {
        self.state.reply_limit.store(bytes, SeqCst);
    }

    pub(crate) fn cuts(&self) -> usize {
        self.state.cuts.load(SeqCst)
    }
}

impl State {
    fn pass_replies(&self, mut server: TcpStream, mut client: TcpStream) {
        let (mut buffer, mut passed) = ([0; 4096], 0);
        while let Ok(count @ 1..) = server.read(&mut buffer) {
            passed += count;
            if passed > self.reply_limit.load(SeqCst) {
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
