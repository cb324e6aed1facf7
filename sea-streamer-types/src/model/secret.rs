use std::{fmt, io::Read, path::PathBuf};

use crate::{Error, Result, StreamUrl, backend::off_runtime};

/// Far above any password, token or private key.
const LONGEST_SECRET: usize = 64 << 10;

/// A password or token, or where to find one. It is never shown.
#[derive(Clone)]
pub struct Secret {
    source: Source,
    /// Errors name the option and not its value, in case that is the secret itself, put there by mistake.
    option: String,
}

#[derive(Clone)]
enum Source {
    Text(String),
    File(PathBuf),
    Variable(String),
}

impl Secret {
    /// The secret itself.
    pub fn text(secret: impl Into<String>) -> Self {
        Self { source: Source::Text(secret.into()), option: String::new() }
    }

    /// What a file holds, without a byte order mark and without line breaks at its end.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { source: Source::File(path.into()), option: "a secret".into() }
    }

    /// What an environment variable holds, without line breaks at its end.
    pub fn env(variable: impl Into<String>) -> Self {
        Self { source: Source::Variable(variable.into()), option: "a secret".into() }
    }

    /// Reads it now. Do not print it.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if it is missing, empty, not UTF-8 or over 64 KiB.
    ///
    /// # Cancel safety
    /// Safe.
    pub async fn reveal(&self) -> Result<String> {
        let (secret, is_in_file) = (self.clone(), matches!(self.source, Source::File(_)));
        if is_in_file {
            off_runtime(move || secret.reveal_blocking()).await
        } else {
            self.reveal_blocking()
        }
    }

    #[doc(hidden)]
    pub fn reveal_blocking(&self) -> Result<String> {
        let option = &self.option;
        let (bytes, place) = match &self.source {
            Source::Text(text) => return Ok(text.clone()),
            Source::File(path) => {
                let (mut bytes, place) = (Vec::new(), format!("the file for {option}"));
                std::fs::File::open(path)
                    .and_then(|file| file.take(LONGEST_SECRET as u64 + 1).read_to_end(&mut bytes))
                    .map_err(|cause| {
                        Error::config(format!("cannot read {place}")).with_source(cause.to_string())
                    })?;
                (bytes, place)
            }
            Source::Variable(name) => {
                let place = format!("the environment variable for {option}");
                let value = std::env::var_os(name)
                    .ok_or_else(|| Error::config(format!("{place} is not set")))?;
                (value.into_encoded_bytes(), place)
            }
        };
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        let problem = match text
            .map(|text| text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']))
        {
            _ if bytes.len() > LONGEST_SECRET => "is over 64 KiB",
            None => "is not UTF-8 text",
            Some("") => "is empty",
            Some(text) => return Ok(text.to_owned()),
        };
        Err(Error::config(format!("{place} {problem}")))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(***)")
    }
}

impl StreamUrl {
    /// The secret that the URL gives as `NAME`, `NAME_file` or `NAME_env`. The one called `password`
    /// may also stand before the host.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if it is given in two ways.
    pub fn secret(&self, name: &str) -> Result<Option<Secret>> {
        let in_options = self.options().filter_map(|(option, value)| {
            let secret = match option.strip_prefix(name)? {
                "" => Secret::text(value),
                "_file" => Secret::file(value),
                "_env" => Secret::env(value),
                _ => return None,
            };
            Some(Secret { option: format!("{option}="), ..secret })
        });
        let mut given =
            in_options.chain(self.password().filter(|_| name == "password").map(Secret::text));
        match (given.next(), given.next()) {
            (secret, None) => Ok(secret),
            _ => Err(Error::config(format!("the URL gives {name} in two ways; keep one"))),
        }
    }
}
