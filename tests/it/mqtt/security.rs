//! TLS, passwords and ACLs.

use sea_streamer_testkit::servers::Certificates;

use super::*;

#[test]
fn tls_client_certificates_and_passwords_work_as_on_redis() {
    let (certificates, passwords) = (Certificates::generate(), secret_file(PASSWORD));
    let [ca, server, key, client, users, acl] =
        ["ca.crt", "server.crt", "server.key", "client.pem", "users", "acl"]
            .map(|it| certificates.path(it));
    Command::new("mosquitto_passwd")
        .args(["-b", "-c", &users, "app", PASSWORD])
        .output_for("")
        .text();
    std::fs::write(&acl, "user app\ntopic readwrite open/#\n").unwrap();
    let broker = Mosquitto::start(&format!(
        "cafile {ca}\ncertfile {server}\nkeyfile {key}\nrequire_certificate true\n\
         allow_anonymous false\npassword_file {users}\nacl_file {acl}"
    ));
    let plain = format!("mqtt://app@127.0.0.1:{}", broker.port());
    let secure = plain.replace("mqtt:", "mqtts:");
    let (tls, password) = (format!("tls_ca={ca}&tls_cert={client}"), passwords.path().display());
    for version in ["5", "3.1.1"] {
        let options = format!("{tls}&version={version}&password_file={password}");
        let group = format!("{secure}/open/{version}?{options}&group=g&mode=resumable");
        subscribe(&group);
        sea(&["produce", &format!("{secure}/open/{version}?{options}")]).output_for("hi\n").text();
        assert_eq!(sea(&["consume", &group, "--count", "1"]).output_for("").text(), "hi\n");
        is_refused(&format!("{secure}?{tls}&version={version}&password_env=WRONG"), "the password");
    }
    is_refused(&format!("{secure}?{tls}&password_env=RIGHT"), "NotAuthorized");
    is_refused(&format!("{secure}?{tls}&password_env=RIGHT&qos=2"), "NotAuthorized");
    is_refused(&format!("{secure}?tls_ca={ca}&password_env=RIGHT"), "tls_cert=");
    is_refused(&format!("{secure}?tls_cert={client}&password_env=RIGHT"), "tls_ca=");
    is_refused(&format!("{plain}?password_env=RIGHT"), "mqtts://");
}
