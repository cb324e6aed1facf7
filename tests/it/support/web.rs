//! A small web server, for what the real registry lacks: logins, TLS, GUIDs and outages.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::Arc,
};

use sea_streamer_net::tls::provider;
use sea_streamer_testkit::servers::Certificates;
use tokio_rustls::rustls::{
    RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

pub(crate) struct Request {
    pub(crate) path: String,
    pub(crate) authorization: String,
    pub(crate) body: String,
}

/// Returns its URL. With TLS, it takes clients with a certificate of the same authority, or else any if the flag is off.
pub(crate) fn serve_web(
    tls: Option<(&Certificates, bool)>,
    answer: impl Fn(Request) -> (u16, String) + Send + Sync + 'static,
) -> String {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let url = format!("http{}://{}", tls.map_or("", |_| "s"), listener.local_addr().unwrap());
    let tls = tls.map(|(files, is_mutual)| server_config(files, is_mutual));
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let (tls, answer) = (tls.clone(), answer.clone());
            std::thread::spawn(move || match tls {
                Some(tls) => {
                    serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), socket), &*answer)
                }
                None => serve(socket, &*answer),
            });
        }
    });
    url
}

fn server_config(files: &Certificates, is_mutual: bool) -> Arc<ServerConfig> {
    let [ca, own] = ["ca.crt", "server.crt"]
        .map(|file| CertificateDer::from_pem_file(files.path(file)).unwrap());
    let mut roots = RootCertStore::empty();
    roots.add(ca).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    let clients = if is_mutual { clients } else { clients.allow_unauthenticated() };
    let key = PrivateKeyDer::from_pem_file(files.path("server.key")).unwrap();
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    config
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![own], key)
        .unwrap()
        .into()
}

fn serve(socket: impl Read + Write, answer: &impl Fn(Request) -> (u16, String)) -> Option<()> {
    let mut socket = BufReader::new(socket);
    let head: Vec<_> =
        socket.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut headers = head.iter().filter_map(|line| line.split_once(": "));
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
    };
    let (path, mut body) = (head.first()?.split(' ').nth(1)?.to_owned(), String::new());
    socket
        .by_ref()
        .take(header("content-length").parse().unwrap_or(0))
        .read_to_string(&mut body)
        .ok()?;
    let (status, reply) =
        answer(Request { path, authorization: header("authorization").into(), body });
    let length = reply.len();
    write!(
        socket.get_mut(),
        "HTTP/1.1 {status} -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{reply}"
    )
    .ok()?;
    socket.get_mut().flush().ok()
}
