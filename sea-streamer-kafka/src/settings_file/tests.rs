use proptest::prelude::*;

use super::*;

const SECRET: &str = "hunter2";

fn read_text(text: &str, url: &str) -> Result<SettingsFile> {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in
        [("a.pem", &b"-----BEGIN X"[..]), ("a.jks", b"\xfe\xed\xfe\xed"), ("a.p12", b"0")]
    {
        std::fs::write(directory.path().join(name), content).unwrap();
    }
    let path = directory.path().join("client.properties");
    std::fs::write(&path, text.replace("DIR", directory.path().to_str().unwrap())).unwrap();
    let url: StreamUrl = url.parse().unwrap();
    let own: Vec<_> = url.options().map(|(name, _)| name.to_owned()).collect();
    read(&path, &overridden_by(&url, own.iter()))
}

fn shown(file: &SettingsFile) -> Vec<String> {
    let last = |value: &str| value.rsplit('/').next().unwrap().to_owned();
    file.properties.iter().map(|(name, value)| format!("{name}={}", last(value))).collect()
}

#[test]
fn a_providers_file_for_java_is_translated() {
    let text = "bootstrap.servers=SASL_SSL://a:9092, b:9092
sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\
    username='key' password='hunter2';
sasl.mechanism=PLAIN
session.timeout.ms=45000
max.request.size=2000000
send.buffer.bytes=-1
key.serializer=org.apache.kafka.common.serialization.StringSerializer
partition.assignment.strategy=org.apache.kafka.clients.consumer.RangeAssignor
group.id=billing
acks=all
ssl.truststore.location=DIR/a.pem
ssl.keystore.location=DIR/a.p12
ssl.endpoint.identification.algorithm=
basic.auth.user.info={{ KEY }}:hunter2
hunter2
hunter2.x==";
    let file = read_text(text, "kafka://?lease=5s").unwrap();
    assert_eq!(Vec::from_iter(file.hosts.iter().map(Host::to_string)), ["a:9092", "b:9092"]);
    let expected = "acks=all message.max.bytes=2000000 sasl.mechanism=PLAIN sasl.password=hunter2 \
        sasl.username=key security.protocol=sasl_ssl ssl.ca.location=a.pem \
        ssl.endpoint.identification.algorithm=none ssl.keystore.location=a.p12";
    assert_eq!(shown(&file).join(" "), expected);
    let unused = file.unused.join(", ");
    assert!(
        unused.contains("group.id (use group=)") && unused.contains("key.serializer"),
        "{unused}"
    );
    assert!(unused.contains("line 16") && !unused.contains(SECRET), "{unused}");
}

#[test]
fn what_would_weaken_security_is_refused_with_a_remedy() {
    let module =
        "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required";
    for (line, advice) in [
        ("ssl.truststore.location=DIR/a.jks", "keytool -list"),
        ("ssl.truststore.location=DIR/a.p12", "keytool -list"),
        ("ssl.keystore.location=DIR/a.jks", "keytool -importkeystore"),
        ("ssl.enabled.protocols=TLSv1.3", "have the broker"),
        ("ssl.cipher.suites=TLS_AES_256_GCM_SHA384", "openssl ciphers"),
        ("ssl.engine.factory.class=x.Y", "remove it"),
        ("securty.protocol=SSL", "if it means security.protocol"),
        ("producer.security.protocol=SSL", "if it means security.protocol"),
        ("SECURITY_PROTOCOL=SSL", "if it means security.protocol"),
        (r#"{"security.protocol":"SSL","sasl.password":"hunter2"}"#, "line 1 of config= is about"),
        ("export KAFKA_SECURITY_PROTOCOL=SSL", "no JSON or `export`"),
        ("tls.enabled=true", "remove it"),
        ("security.protocol=SSL sasl.password=hunter2", "two settings"),
        ("bootstrap.servers=u:hunter2@a:1", "use sasl.username"),
        ("sasl.password=${env:hunter2}", "password_env="),
        ("sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required;", "a callback"),
        (&format!("{module} username=a password=hunter2 tokenauth=true;"), "the options are"),
        (&format!("{module} username=\"a\" password=\"hunter2;"), "must be like"),
        (&format!("{module}\n username=\"a\" password=\"hunter2\";"), "must be like"),
    ] {
        let error =
            read_text(line, "kafka://").err().unwrap_or_else(|| panic!("{line}")).to_string();
        assert!(error.contains(advice) && !error.contains(SECRET), "{line}: {error}");
    }
    let replaced =
        read_text("ssl.truststore.location=DIR/a.jks", "kafka://?ssl.ca.location=ca.pem");
    assert!(replaced.unwrap().properties.is_empty());
}

proptest! {
    #[test]
    fn a_jaas_line_gives_back_any_password(password in r#"[a-c"'\\;= é]{0,8}"#, noise in r#"[a="'\\; é]{0,12}"#) {
        let quoted = password.replace('\\', r"\\").replace('"', "\\\"");
        let line = format!("M required username = u password=\"{quoted}\" ;");
        prop_assert_eq!(jaas::parse(&line), Some(("M", vec![("username", "u".into()), ("password", password)])));
        let noisy = format!("M required{noise}");
        prop_assert!(jaas::parse(&noisy).is_none_or(|(module, _)| module == "M"));
    }
}
