//! What a registry's URL says.

use std::{path::Path, time::Duration};

use sea_streamer_net::{http, properties, tls::TlsOptions};
use sea_streamer_types::{
    Result, Secret, StreamUrl,
    backend::{OptionValue, nearest},
};
use url::Url;

use crate::error::wrong;

const NAMES: &[&str] = &[
    "config",
    "id_in_header",
    "password_env",
    "password_file",
    "subjects",
    "timeout",
    "tls_ca",
    "tls_cert",
    "tls_key",
    "tls_verify",
    "token",
    "token_env",
    "token_file",
    "writing",
];

/// How the subject that a codec writes under is named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Subjects {
    /// `STREAM-value`, or `STREAM-key`.
    #[default]
    Topic,
    /// The record's full name.
    Record,
    /// `STREAM-RECORD`.
    TopicRecord,
}

/// Which schema a codec that has [its own](crate::SchemaCodec::schema) writes with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Writing {
    /// Its own, which it registers if need be.
    #[default]
    Register,
    /// Its own, which the subject must have already.
    Registered,
    /// The subject's latest.
    Latest,
}

fn choice<T: Copy>(text: &str, choices: [(&str, T); 3]) -> Result<T> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    let unknown = || wrong(format!("{text:?} is not one of {}", choices.map(|it| it.0).join(", ")));
    found.map(|(_, value)| *value).ok_or_else(unknown)
}

impl OptionValue for Subjects {
    fn parse(text: &str) -> Result<Self> {
        choice(
            text,
            [("topic", Self::Topic), ("record", Self::Record), ("topic-record", Self::TopicRecord)],
        )
    }
}

impl OptionValue for Writing {
    fn parse(text: &str) -> Result<Self> {
        choice(
            text,
            [
                ("register", Self::Register),
                ("registered", Self::Registered),
                ("latest", Self::Latest),
            ],
        )
    }
}

/// What the URL says for every codec.
#[derive(Clone, Copy)]
pub(crate) struct Overrides {
    pub(crate) subjects: Option<Subjects>,
    pub(crate) writing: Option<Writing>,
    pub(crate) id_in_header: Option<bool>,
}

pub(crate) enum Credentials {
    None,
    Basic(String, Secret),
    Bearer(Secret),
}

impl Credentials {
    /// A file is read for each request, so that it can be rotated.
    pub(crate) fn header(&self) -> Result<Option<String>> {
        Ok(match self {
            Self::None => None,
            Self::Basic(user, password) => Some(http::basic(user, &password.reveal_blocking()?)),
            Self::Bearer(token) => Some(format!("Bearer {}", token.reveal_blocking()?.trim())),
        })
    }

    fn of(url: &StreamUrl) -> Result<Self> {
        match (url.user(), url.secret("password")?, url.secret("token")?) {
            (Some(user), Some(password), None) => Ok(Self::Basic(user.to_owned(), password)),
            (None, None, Some(token)) => Ok(Self::Bearer(token)),
            (None, None, None) => {
                url.option::<String>("config")?.map_or(Ok(Self::None), Self::in_file)
            }
            _ => Err(wrong("a registry's URL has a user with a password, or else a token")),
        }
    }

    fn in_file(file: String) -> Result<Self> {
        let mut settings = properties::read(Path::new(&file))?;
        let mut take = |name: &str| {
            settings.remove(&format!("schema.registry.{name}")).or(settings.remove(name))
        };
        if let Some(token) = take("bearer.auth.token") {
            return Ok(Self::Bearer(Secret::text(token.value)));
        }
        let info = take("basic.auth.user.info").map(|it| it.value).unwrap_or_default();
        let (user, password) = info.split_once(':').ok_or_else(|| {
            wrong("config= has neither basic.auth.user.info=USER:PASSWORD nor bearer.auth.token")
        })?;
        Ok(Self::Basic(user.to_owned(), Secret::text(password)))
    }
}

pub(crate) struct Options {
    /// Without credentials or options.
    pub(crate) base: Url,
    pub(crate) credentials: Credentials,
    pub(crate) tls: Option<TlsOptions>,
    pub(crate) timeout: Duration,
    pub(crate) overrides: Overrides,
}

impl Options {
    /// It may read a file.
    pub(crate) fn of(url: &StreamUrl) -> Result<Self> {
        let ("http" | "https", [host]) = (url.scheme(), url.hosts()) else {
            return Err(wrong(
                "a registry's URL has one host, as in https://registry.example:8081",
            ));
        };
        if let Some((unknown, _)) = url.options().find(|(name, _)| !NAMES.contains(name)) {
            let advice = match nearest(unknown, NAMES.iter().copied()) {
                Some(near) => format!("did you mean {near:?}?"),
                None => format!("the options are {}", NAMES.join(", ")),
            };
            return Err(wrong(format!("unknown option {unknown:?} for a registry; {advice}")));
        }
        let mut base = Url::parse(&format!("{}://{host}", url.scheme()))
            .map_err(|cause| wrong("malformed URL").with_source(cause.to_string()))?;
        base.path_segments_mut()
            .iter_mut()
            .for_each(|path| _ = path.pop_if_empty().extend(url.segments()));
        let (tls, has_tls) = (TlsOptions::default().overridden_by(url)?, url.scheme() == "https");
        if !has_tls && tls != TlsOptions::default() {
            return Err(wrong("http:// is not encrypted, so it has no tls_ options; use https://"));
        }
        Ok(Self {
            base,
            credentials: Credentials::of(url)?,
            tls: has_tls.then_some(tls),
            timeout: url.option("timeout")?.unwrap_or(Duration::from_secs(10)),
            overrides: Overrides {
                subjects: url.option("subjects")?,
                writing: url.option("writing")?,
                id_in_header: url.option("id_in_header")?,
            },
        })
    }
}
