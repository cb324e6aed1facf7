//! Java's settings for TLS, and its key and trust stores.

use std::path::Path;

use sea_streamer_net::read_file;
use sea_streamer_types::Result;

use super::refusal;
use crate::security::Properties;

const JKS_MAGIC: &[u8] = b"\xfe\xed\xfe\xed";

/// A store is told by its content, as Java does. One that the URL has a replacement for is dropped.
pub(super) fn translate(settings: &mut Properties, overridden: &[String]) -> Result<()> {
    let is_replaced = |start: &str| overridden.iter().any(|name| name.starts_with(start));
    let is_pem = |bytes: &[u8]| bytes.windows(11).any(|part| part == b"-----BEGIN ");
    _ = (settings.remove("ssl.truststore.type"), settings.remove("ssl.keystore.type"));
    let name = "ssl.truststore.location";
    if let Some(file) = settings.remove(name).filter(|_| !is_replaced("ssl.ca.")) {
        if !is_pem(&read_file(name, Path::new(&file))?) {
            let advice = "only PEM can be read. Run `keytool -list -rfc -keystore STORE > ca.pem`, and \
                          add ssl.ca.location=ca.pem to the URL";
            return Err(refusal(name, advice));
        }
        settings.insert("ssl.ca.location".into(), file);
    }
    let name = "ssl.keystore.location";
    match settings.remove(name).filter(|_| !is_replaced("ssl.certificate.")) {
        Some(file) => match read_file(name, Path::new(&file))? {
            store if is_pem(&store) => {
                settings.insert("ssl.certificate.location".into(), file.clone());
                settings.insert("ssl.key.location".into(), file);
            }
            store if store.starts_with(JKS_MAGIC) => {
                let advice = "JKS cannot be read. Run `keytool -importkeystore -srckeystore STORE -destkeystore \
                              client.p12 -deststoretype pkcs12`, and name that file";
                return Err(refusal(name, advice));
            }
            _ => _ = settings.insert(name.into(), file),
        },
        None if !is_replaced(name) => _ = settings.remove("ssl.keystore.password"),
        None => {}
    }
    for (java, ours) in [
        ("ssl.truststore.certificates", "ssl.ca.pem"),
        ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
        ("ssl.keystore.key", "ssl.key.pem"),
    ] {
        if let Some(pem) =
            settings.remove(java).filter(|_| !is_replaced(ours.trim_end_matches("pem")))
        {
            settings.insert(ours.into(), in_lines(&pem));
        }
    }
    translate_protocols(settings)
}

/// A value that is continued over lines has lost their ends.
fn in_lines(pem: &str) -> String {
    let parts = pem.split("-----").enumerate().flat_map(|(place, part)| match place % 2 {
        1 => vec![format!("-----{part}-----")],
        _ => {
            let base64: Vec<_> = part.chars().filter(|c| !c.is_whitespace()).collect();
            base64.chunks(64).map(String::from_iter).collect()
        }
    });
    parts.map(|line| line + "\n").collect()
}

fn translate_protocols(settings: &mut Properties) -> Result<()> {
    // Even ssl.protocol=TLSv1.3 lets Java fall back to 1.2.
    settings.remove("ssl.protocol");
    let name = "ssl.enabled.protocols";
    if settings.remove(name).is_some_and(|list| !list.contains("TLSv1.2")) {
        return Err(refusal(
            name,
            "TLS 1.2 cannot be ruled out here, so have the broker do that, and remove it",
        ));
    }
    let name = "ssl.cipher.suites";
    if settings.get(name).is_some_and(|list| list.contains("TLS_")) {
        return Err(refusal(
            name,
            "give OpenSSL's names for them, which `openssl ciphers -stdname` lists",
        ));
    }
    if let Some(check) = settings.get_mut("ssl.endpoint.identification.algorithm") {
        *check = if check.is_empty() { "none".into() } else { check.to_lowercase() };
    }
    // For Java, an empty one is as good as none.
    settings.retain(|name, value| !(name.starts_with("ssl.") && value.is_empty()));
    Ok(())
}
