//! The settings files that providers hand out for Java's clients and for librdkafka.

use std::{collections::BTreeMap, path::Path};

use java_properties::{LineContent, PropertiesIter};
use sea_streamer_types::Result;

use crate::{read_file, wrong};

/// Only librdkafka has these, and in its files a backslash is no escape.
const LITERAL: &[&str] = &[
    "https.ca.location",
    "sasl.oauthbearer.client.secret",
    "sasl.password",
    "sasl.username",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.crl.location",
    "ssl.key.location",
];

/// A value, which may be secret, and the number of its line.
pub struct Setting {
    pub value: String,
    pub line: usize,
}

/// Reads the file that `config=` names. Of two lines with one name, the later counts. It blocks.
pub fn read(file: &Path) -> Result<BTreeMap<String, Setting>> {
    let text = String::from_utf8(read_file("config", file)?).ok().filter(|it| !it.contains('\0'));
    parse(&text.ok_or_else(|| wrong("the file that config= names is not UTF-8; save it as that"))?)
}

fn parse(text: &str) -> Result<BTreeMap<String, Setting>> {
    let escaped = text.split_inclusive('\n').map(|line| match line.split_once('=') {
        Some((name, _)) if LITERAL.contains(&name.trim()) => line.replace('\\', r"\\"),
        _ => line.to_owned(),
    });
    // The parser drops a last line that ends in a backslash.
    let (text, mut settings) = (escaped.collect::<String>() + "\n", BTreeMap::new());
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        // The parser's own error may quote a secret.
        let line = line.map_err(|cause| {
            let line = cause.line_number().unwrap_or(0);
            wrong(format!("line {line} of config= has a bad escape; write a backslash as two"))
        })?;
        if let LineContent::KVPair(name, value) = line.content() {
            let (value, line) = (value.trim().to_owned(), line.line_number());
            settings.insert(name.clone(), Setting { value, line });
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backslash_escapes_for_java_and_not_for_librdkafka() {
        let text = "# note\r\na.b = x\\\r\n   y\\u00e9 \r\nsasl.password=p\\q#é\\\r\nc: 1\nc 2";
        let settings = parse(text).unwrap();
        let found = settings.iter().map(|(name, it)| (&**name, &*it.value, it.line));
        assert_eq!(
            found.collect::<Vec<_>>(),
            [("a.b", "xyé", 2), ("c", "2", 6), ("sasl.password", r"p\q#é\", 4)]
        );
        let error = parse("\nsecret=hunter\\u2").err().unwrap().to_string();
        assert!(error.contains("line 2") && !error.contains("hunter"), "{error}");
    }
}
