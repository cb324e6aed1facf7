//! Each way into Kafka, passed and refused, on one broker with a listener for each.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use sea_streamer::{kafka::*, *};
use sea_streamer_testkit::{
    eventually,
    servers::{Certificates, KafkaCluster, free_port},
};

use crate::support::*;

const REFUSED: &str = "Kafka refused the credentials";

/// An unsigned token, which the broker's own validator for development accepts.
fn token(seconds_left: i64) -> String {
    let now = Timestamp::now().as_millis() / 1000;
    let claims = format!(r#"{{"sub":"app","iat":{},"exp":{}}}"#, now - 3600, now + seconds_left);
    [r#"{"alg":"none"}"#, &claims, ""].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
}

fn start(certificates: &Certificates, listeners: &[(&str, &str, u16)]) -> KafkaCluster {
    let [ca, server, elsewhere] =
        ["ca.crt", "server.pem", "elsewhere.pem"].map(|file| certificates.path(file));
    let module = "sasl.jaas.config=org.apache.kafka.common.security";
    let plain = format!(r#"plain.{module}.plain.PlainLoginModule required user_app="{PASSWORD}";"#);
    let properties = format!(
        r#"ssl.keystore.type=PEM
ssl.keystore.location={server}
ssl.truststore.type=PEM
ssl.truststore.location={ca}
listener.name.mutual.ssl.client.auth=required
listener.name.misnamed.ssl.keystore.location={elsewhere}
listener.name.clear.sasl.enabled.mechanisms=PLAIN
listener.name.clear.{plain}
listener.name.sasl.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER
listener.name.sasl.{plain}
listener.name.sasl.scram-sha-256.{module}.scram.ScramLoginModule required;
listener.name.sasl.scram-sha-512.{module}.scram.ScramLoginModule required;
listener.name.sasl.oauthbearer.{module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";
listener.name.sasl.oauthbearer.connections.max.reauth.ms=3600000
"#
    );
    let [small, large] = [256, 512]
        .map(|bits| format!("--add-scram=SCRAM-SHA-{bits}=[name=app,password={PASSWORD}]"));
    KafkaCluster::with_listeners(listeners, &properties, &[&small, &large])
}

#[test]
fn each_way_to_log_in_admits_the_right_and_refuses_the_wrong() {
    let (ours, theirs) = (Certificates::generate(), Certificates::generate());
    let listeners = [
        ("TLS", "SSL"),
        ("MUTUAL", "SSL"),
        ("MISNAMED", "SSL"),
        ("SASL", "SASL_SSL"),
        ("CLEAR", "SASL_PLAINTEXT"),
    ];
    let listeners = listeners.map(|(name, protocol)| (name, protocol, free_port()));
    let _broker = start(&ours, &listeners);
    let ca = ours.path("ca.crt");
    let [tls, mutual, misnamed, sasl, clear] = listeners.map(|(_, protocol, port)| {
        let roots = if protocol.ends_with("SSL") {
            format!("&ssl.ca.location={ca}")
        } else {
            String::new()
        };
        format!("kafka://127.0.0.1:{port}?security.protocol={protocol}{roots}")
    });
    let bare = |url: &str| format!("{}?connect_timeout=3s", url.split_once('?').unwrap().0);

    is_admitted(&tls, &[]);
    let by_system_roots = format!("{}&security.protocol=ssl", bare(&tls));
    is_admitted(&by_system_roots, &[("SSL_CERT_FILE", &ca)]);
    is_refused(&by_system_roots, "certificate is not trusted");
    is_refused(&misnamed, "is for another host name");
    is_refused(&bare(&tls), "may expect TLS or SASL");
    is_refused(&bare(&clear), "may expect TLS or SASL");
    is_refused(&format!("{}&security.protocol=ssl", bare(&clear)), "may have no TLS");

    let as_client_of = |authority: &Certificates| {
        let [certificate, key] = ["client.crt", "client.key"].map(|file| authority.path(file));
        format!("{mutual}&ssl.certificate.location={certificate}&ssl.key.location={key}")
    };
    is_admitted(&as_client_of(&ours), &[]);
    is_refused(&as_client_of(&theirs), "a client certificate");
    is_refused(&mutual, "a client certificate");

    for (url, mechanism) in
        [(&clear, "PLAIN"), (&sasl, "PLAIN"), (&sasl, "SCRAM-SHA-256"), (&sasl, "SCRAM-SHA-512")]
    {
        let login = |password| {
            format!("{url}&sasl.mechanism={mechanism}").replace("//", &format!("//app:{password}@"))
        };
        is_admitted(&login(PASSWORD), &[]);
        is_refused(&login(WRONG_PASSWORD), REFUSED);
    }
    let (plain, file) =
        (format!("{sasl}&sasl.mechanism=PLAIN&sasl.username=app"), secret_file(PASSWORD));
    is_admitted(&format!("{plain}&password_file={}&debug=all", file.path().display()), &[]);
    is_admitted(&format!("{plain}&sasl.password_env=RIGHT"), &[]);
    is_refused(&format!("{plain}&password_env=WRONG"), REFUSED);
    is_refused(
        &format!("{tls}&sasl.username=app&password_env=RIGHT"),
        "credentials need security.protocol=",
    );

    let (valid, expired) = (secret_file(&token(600)), secret_file(&token(-600)));
    is_admitted(&format!("{sasl}&oauth_token_file={}", valid.path().display()), &[]);
    is_refused(&format!("{sasl}&oauth_token_file={}", expired.path().display()), REFUSED);
    files_of_settings_log_in(&ours, listeners.map(|(.., port)| port));
    with("memory://unused", async |fixture| {
        tokens_are_renewed_by_the_callback(&sasl, fixture).await
    });
}

fn files_of_settings_log_in(certificates: &Certificates, [tls, mutual, _, sasl, _]: [u16; 5]) {
    let [ca, client] = ["ca.crt", "client.pem"].map(|file| certificates.path(file));
    let hosts = format!("kafka+ssl://127.0.0.1:{tls},kafka+ssl://127.0.0.1:{tls}");
    is_admitted(&format!("{hosts}?ssl.ca.location={ca}"), &[]);
    is_refused(&format!("{hosts}?security.protocol=plaintext"), "is encrypted");

    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("app:{PASSWORD}")));
    let issuer = serve_web(Some((certificates, false)), move |request| {
        match (request.authorization == basic, &*request.body) {
            (true, "grant_type=client_credentials&scope=a+b") => {
                (200, format!(r#"{{"access_token":"{}","expires_in":600}}"#, token(600)))
            }
            _ => (
                401,
                format!(r#"{{"error":"invalid_client","error_description":"{WRONG_PASSWORD}"}}"#),
            ),
        }
    });
    let java = format!(
        "bootstrap.servers=127.0.0.1:{sasl}\r\nsecurity.protocol=SASL_SSL\r\nssl.truststore.type=PEM\r\nssl.truststore.location={ca}\r\n"
    );
    let jaas = |module| {
        format!(
            "sasl.jaas.config=org.apache.kafka.common.security.{module}LoginModule required \\\r\n "
        )
    };
    let oauth = format!(
        "sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url={issuer}/token\nhttps.ca.location={ca}\n"
    );
    let librdkafka = format!(
        "metadata.broker.list=127.0.0.1:{sasl}\nsecurity.protocol=sasl_ssl\nssl.ca.location={ca}\n"
    );
    for (text, refusal) in [
        (
            format!(
                "{java}sasl.mechanism=SCRAM-SHA-512\r\n{} username=\"app\" password=\"SECRET\";",
                jaas("scram.Scram")
            ),
            REFUSED,
        ),
        (
            format!(
                "{librdkafka}sasl.mechanisms=PLAIN\nsasl.username=app\nsasl.password=SECRET\nSECRET"
            ),
            REFUSED,
        ),
        (
            format!(
                "{java}{oauth}{} clientId='app' clientSecret='SECRET' scope='a b';",
                jaas("oauthbearer.OAuthBearer")
            ),
            "invalid_client",
        ),
        (
            format!(
                "{librdkafka}{oauth}sasl.oauthbearer.method=oidc\nsasl.oauthbearer.client.id=app\nsasl.oauthbearer.client.secret=SECRET\nsasl.oauthbearer.scope=a b"
            ),
            "invalid_client",
        ),
    ] {
        let [right, wrong] = [PASSWORD, WRONG_PASSWORD]
            .map(|password| secret_file(&text.replace("SECRET", password)));
        is_admitted(
            &format!("kafka://?config={}&debug=conf,security", right.path().display()),
            &[],
        );
        is_refused(&format!("kafka://?config={}", wrong.path().display()), refusal);
    }

    // The URL's host and protocol win over the file's.
    let continued = |file| {
        std::fs::read_to_string(certificates.path(file)).unwrap().trim().replace('\n', " \\\n  ")
    };
    let inline = format!(
        "ssl.keystore.key={}\nssl.keystore.certificate.chain={}",
        continued("client.key"),
        continued("client.crt")
    );
    for identity in [format!("ssl.keystore.location={client}"), inline] {
        let file = secret_file(&format!("{java}ssl.keystore.type=PEM\n{identity}"));
        is_admitted(
            &format!(
                "kafka://127.0.0.1:{mutual}?security.protocol=ssl&debug=conf&config={}",
                file.path().display()
            ),
            &[],
        );
    }
}

/// The broker ends a session when its token runs out.
async fn tokens_are_renewed_by_the_callback(url: &str, fixture: &Fixture) {
    let calls = Arc::new(AtomicU32::new(0));
    let counted = calls.clone();
    let options = KafkaOptions::new().oauth(move || {
        counted.fetch_add(1, SeqCst);
        async { Ok(OAuthToken::new(token(6), Duration::from_secs(4))) }
    });
    let kafka = KafkaStreamer::connect_with(url.parse().unwrap(), options).await.unwrap();
    let producer = kafka.producer("renewed", ProducerOptions::new()).await.unwrap();
    producer.send("first").await.unwrap().await.unwrap();
    let mut consumer = kafka.consumer(&["renewed"], ConsumerOptions::new()).await.unwrap();
    let before = calls.load(SeqCst);
    eventually(async || calls.load(SeqCst) >= before + 4).await;
    producer.send("later").await.unwrap().await.unwrap();
    assert_eq!(soon(consumer.next()).await.unwrap().unwrap().text().unwrap(), "later");

    let failing = KafkaOptions::new().oauth(async || Err("the issuer is away".into()));
    let error = KafkaStreamer::connect_with(url.parse().unwrap(), failing).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unauthorized && error.to_string().contains("the issuer is away")
    );
    assert!(!fixture.log().contains("eyJ"));
}
