//! What several of sea-streamer's crates need to reach their servers. It is promised to nobody else.
#![doc(hidden)]
#![allow(missing_docs, missing_debug_implementations, reason = "it has no public interface")]

#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "properties")]
pub mod properties;
#[cfg(feature = "tls")]
pub mod tls;

use std::{io::Read, path::Path};

use sea_streamer_types::{Error, ErrorKind, Result};

/// Several times the size of a system's whole bundle of roots.
const LARGEST_FILE: u64 = 4 << 20;

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

/// The file that `option` names, without a byte order mark. It blocks. Errors leave the path out, in case a
/// secret has been put there by mistake.
pub fn read_file(option: &str, file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes))
        .map_err(|cause| {
            wrong(format!("cannot read the file that {option}= names"))
                .with_source(cause.to_string())
        })?;
    if bytes.len() as u64 == LARGEST_FILE {
        return Err(wrong(format!("the file that {option}= names is over 4 MiB")));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}
