//! Each way into Redis, passed and refused.

use sea_streamer::{redis::*, *};
use sea_streamer_testkit::servers::{Certificates, RedisServer, SentinelGroup, free_port};

use crate::support::*;

/// A server, and its TLS port as a URL with a harmless option.
pub(crate) fn with_tls(
    certificates: &Certificates,
    name: &str,
    more: &[&str],
) -> (RedisServer, String) {
    let port = free_port().to_string();
    let [ca, certificate, key] = ["ca.crt", &format!("{name}.crt"), &format!("{name}.key")]
        .map(|file| certificates.path(file));
    let files =
        ["--tls-ca-cert-file", &ca, "--tls-cert-file", &certificate, "--tls-key-file", &key];
    let server = RedisServer::start(&[&["--tls-port", &port], &files[..], more].concat());
    (server, format!("rediss://127.0.0.1:{port}?connect_timeout=3s"))
}

#[test]
fn a_password_comes_from_the_url_a_file_a_variable_or_the_program() {
    let server = RedisServer::start(&["--requirepass", PASSWORD]);
    let (right, wrong) = (secret_file(PASSWORD), secret_file(WRONG_PASSWORD));
    let url = |login: &str, option: &str| {
        format!("redis://{login}127.0.0.1:{}?resp3=true&{option}", server.port())
    };
    let ways = |password: &str, file: &std::path::Path, variable: &str| {
        [
            url(&format!(":{password}@"), ""),
            url("", &format!("password_file={}", file.display())),
            url("default@", &format!("password_env={variable}")),
        ]
    };
    ways(PASSWORD, right.path(), "RIGHT").iter().for_each(|url| is_admitted(url, &[]));
    ways(WRONG_PASSWORD, wrong.path(), "WRONG")
        .iter()
        .for_each(|url| is_refused(url, "refused the credentials"));
    is_refused(&url("", ""), "needs a password");
    is_refused(&url(&format!("{PASSWORD}@"), ""), "refused the credentials");
    is_refused(&url("", &format!("password_env={PASSWORD}")), "password_env= is not set");
    is_refused(&url("", &format!("password_file={PASSWORD}")), "cannot read the file");
    is_refused(&url(":a@", "password_env=RIGHT"), "in two ways");

    with("memory://unused", async |_| {
        let options = |password| RedisOptions::new().password(Secret::text(password));
        let connect = |password| {
            RedisStreamer::connect_with(server.url().parse().unwrap(), options(password))
        };
        let (streamer, error) =
            (connect(PASSWORD).await.unwrap(), connect(WRONG_PASSWORD).await.unwrap_err());
        assert_eq!(error.kind(), ErrorKind::Unauthorized);
        assert!(!format!("{streamer:?} {error:?} {:?}", options(PASSWORD)).contains("s3cret"));
    });
}

#[test]
fn a_password_file_is_read_again_for_each_connection() {
    let (server, file) =
        (RedisServer::start(&["--user", "app", "on", ">old", "~*", "+@all"]), secret_file("old"));
    let url =
        format!("redis://app@127.0.0.1:{}?password_file={}", server.port(), file.path().display());
    with(&url, async |redis| {
        let producer = redis.writer("s").await;
        producer.send("before").await.unwrap().await.unwrap();
        std::fs::write(&file, "new").unwrap();
        assert_eq!(server.ask("ACL SETUSER app resetpass >new"), "OK");
        assert_ne!(server.ask("CLIENT KILL USER app"), "0");
        soon(producer.send("after").await.unwrap()).await.unwrap();
    });
}

#[test]
fn an_acl_user_reaches_its_own_streams_and_is_told_what_it_lacks() {
    let user = documented_redis_user("~orders* ~sea-streamer:*");
    let server = RedisServer::start(&user.iter().map(String::as_str).collect::<Vec<_>>());
    let url = |password| format!("redis://app:{password}@127.0.0.1:{}?shards=2", server.port());
    is_admitted(&url(PASSWORD), &[]);
    is_refused(&url(WRONG_PASSWORD), "refused the credentials");
    server.ask("ACL SETUSER app -watch");
    is_refused(&url(PASSWORD), "safe retries need EVAL, WATCH and MULTI");
    is_admitted(&format!("{}&idempotent=false", url(PASSWORD)), &[]);
    server.ask("ACL SETUSER app resetkeys ~sea-streamer:*");
    is_refused(&url(PASSWORD), "this Redis user is not allowed to");
}

#[test]
fn a_certificate_must_be_trusted_and_for_the_host() {
    let (ours, theirs) = (Certificates::generate(), Certificates::generate());
    let (ca, open) = (ours.path("ca.crt"), ["--tls-auth-clients", "no"]);
    let (_server, url) = with_tls(&ours, "server", &open);
    is_admitted(&format!("{url}&tls_ca={ca}"), &[]);
    // This is how a system names its roots.
    is_admitted(&url, &[("SSL_CERT_FILE", &ca)]);
    is_admitted(&format!("{url}&tls_verify=false"), &[]);
    is_refused(&url, "certificate is not trusted");
    is_refused(&format!("{url}&tls_ca={}", theirs.path("ca.crt")), "certificate is not trusted");
    is_refused(
        &format!("{url}&tls_ca={}", ours.path("client.key")),
        "a PEM file with a certificate",
    );

    let (_server, url) = with_tls(&ours, "elsewhere", &open);
    is_refused(&format!("{url}&tls_ca={ca}"), "for another host name");
    is_admitted(&format!("{url}&tls_ca={ca}&tls_server_name=elsewhere.test"), &[]);
}

#[test]
fn a_client_certificate_must_be_one_that_the_server_trusts() {
    let (ours, theirs) = (Certificates::generate(), Certificates::generate());
    let (_server, url) = with_tls(&ours, "server", &[]);
    let url = format!("{url}&tls_ca={}", ours.path("ca.crt"));
    let with_key = |key: &str| format!("{url}&tls_cert={}&tls_key={key}", ours.path("client.crt"));
    is_admitted(&with_key(&ours.path("client.key")), &[]);
    is_admitted(&format!("{url}&tls_cert={}", ours.path("client.pem")), &[]);
    is_refused(&url, "may want a client certificate");
    is_refused(
        &format!("{url}&tls_cert={}", theirs.path("client.pem")),
        "may want a client certificate",
    );
    is_refused(&with_key(&theirs.path("client.key")), "does not go with tls_cert=");
}

#[test]
fn the_wrong_protocol_for_a_port_is_named() {
    let (server, url) = with_tls(&Certificates::generate(), "server", &[]);
    let plain = format!("127.0.0.1:{}?connect_timeout=2s", server.port());
    is_refused(&url.replace("rediss", "redis"), "may expect TLS, which is rediss://");
    is_refused(&format!("rediss://{plain}&tls_verify=false"), "has no TLS, use redis://");
    is_refused(&format!("redis://{plain}&tls_verify=false"), "use rediss://");
    is_refused(&format!("kafka://{plain}"), "may not be Kafka's");
    is_refused(
        &format!("redis://{}?connect_timeout=2s", kafka_brokers()),
        "may not be a Redis server",
    );
}

#[test]
fn sentinels_have_a_password_of_their_own() {
    let group = SentinelGroup::start(&[]);
    for sentinel in &group.sentinels {
        assert_eq!(sentinel.ask(format_args!("ACL SETUSER default resetpass >{PASSWORD}")), "OK");
    }
    let url = format!("{}?sentinel=main", group.url());
    is_admitted(&format!("{url}&sentinel_password_env=RIGHT"), &[]);
    is_refused(&format!("{url}&sentinel_password={WRONG_PASSWORD}"), "sentinel_password=");
    is_refused(&url, "sentinel_password=");
}

#[test]
fn valkey_schemes_and_unix_sockets_reach_the_same_server() {
    let (certificates, directory) = (Certificates::generate(), tempfile::tempdir().unwrap());
    let socket = directory.path().join("the server.sock").display().to_string();
    let settings = ["--unixsocket", &socket, "--requirepass", PASSWORD, "--tls-auth-clients", "no"];
    let (server, tls) = with_tls(&certificates, "server", &settings);
    let (tls_host, _) = tls.trim_start_matches("rediss://").split_once('?').unwrap();
    let (login, ca) = (format!(":{PASSWORD}@"), certificates.path("ca.crt"));
    let urls = [
        format!("valkey://{login}127.0.0.1:{}/2/orders", server.port()),
        format!("valkeys://{login}{tls_host}/2/orders?tls_ca={ca}"),
        format!("redis+unix://{login}{socket}/2/orders"),
        format!("valkey+unix://{login}{}/2/orders?resp3=true", socket.replace('/', "%2F")),
    ];
    for (number, url) in (0..).zip(&urls) {
        with(url, async |fixture| {
            fixture.send_numbers("orders", number..number + 1).await;
            let read = fixture.read_to_end("orders", ConsumerOptions::new()).await;
            assert_eq!(read.len(), number as usize + 1, "{url}");
        });
    }
    assert_eq!(server.ask(format!("-a {PASSWORD} -n 2 XLEN orders")), "4");

    is_refused(&format!("redis+unix://{socket}?resp3=true"), "needs a password");
    is_refused(&format!("redis+unix://{login}{socket}.sock?resp3=true"), "cannot connect to /");
    is_refused(&format!("{}?tls_ca={ca}", urls[0]), "use valkeys://");
}

#[test]
fn the_servers_refusal_is_a_typed_cause() {
    let server = RedisServer::start(&["--requirepass", PASSWORD]);
    with("memory://unused", async |_| {
        let error = RedisStreamer::connect(&server.url()).await.unwrap_err();
        assert_eq!(error.cause_as::<Refusal>().map(Refusal::code), Some("NOAUTH"));
    });
}
