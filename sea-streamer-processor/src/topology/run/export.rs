//! An application's state as a file: lines of JSON, with a checksum in the last.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use sea_streamer_types::{
    Bytes, Error, ErrorKind, Header, Message, Record, Result, ShardId, Streamer, Task,
    backend::off_runtime,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use xxhash_rust::xxh3::Xxh3;

use super::{
    contents::{TASKS_AT_ONCE, cursor_in, open_all, unread},
    division::write,
    lineage::Lineage,
    manifest::{Manifest, NAME, VERSION},
    restore::Checkpoint,
    stored::{StoredState, TaskCopy},
};
use crate::{topology::envelope::Envelope, wrong};

const FORMAT: u32 = 1;
const PAGE_BYTES: usize = 2 << 20;
/// A row may have 256 MiB, and takes a third more as text.
const LONGEST_LINE: u64 = 400 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    State {
        version: u32,
        group: String,
        manifest: Box<Manifest>,
    },
    /// The rows and the checkpoint that follow are this task's.
    Task(String),
    Row(Base64, Base64),
    Checkpoint(Checkpoint),
    /// One that is on its way through a repartitioning.
    Message {
        stream: String,
        shard: u32,
        key: Option<Base64>,
        payload: Base64,
        headers: Vec<(String, Option<Base64>)>,
    },
    /// The hash of all lines before it.
    End(String),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Base64(Bytes);

impl From<&[u8]> for Base64 {
    fn from(bytes: &[u8]) -> Self {
        Self(Bytes::copy_from_slice(bytes))
    }
}

impl From<Base64> for String {
    fn from(Base64(bytes): Base64) -> Self {
        STANDARD.encode(bytes)
    }
}

impl TryFrom<String> for Base64 {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        STANDARD.decode(text).map(|bytes| Self(bytes.into()))
    }
}

impl From<&Message> for Line {
    fn from(message: &Message) -> Self {
        Self::Message {
            stream: message.stream().to_string(),
            shard: message.shard(),
            key: message.key().map(Base64::from),
            payload: message.payload().unwrap_or_default().into(),
            headers: message
                .headers()
                .iter()
                .map(|it| (it.name().to_owned(), it.value().map(Base64::from)))
                .collect(),
        }
    }
}

fn file_failed(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Backend, "the export's file has failed").with_source(cause.to_string())
}

struct Writer<W> {
    to: W,
    hash: Xxh3,
}

impl<W: AsyncWrite + Unpin> Writer<W> {
    async fn write(&mut self, lines: impl IntoIterator<Item = Line>) -> Result<()> {
        let mut text = Vec::new();
        for line in lines {
            let line = serde_json::json!(line).to_string();
            self.hash.update(line.as_bytes());
            text.extend_from_slice(line.as_bytes());
            text.push(b'\n');
        }
        self.to.write_all(&text).await.map_err(file_failed)
    }

    async fn write_rows(&mut self, copy: &TaskCopy) -> Result<()> {
        let mut start = Vec::new();
        loop {
            let (local, from) = (copy.local.clone(), start);
            let page = off_runtime(move || {
                let (mut page, mut bytes) = (Vec::new(), 0);
                local.snapshot()?.scan(&from, b"\xff", |key, value| {
                    page.push(Line::Row(key.into(), value.into()));
                    bytes += 64 + key.len() + value.len();
                    bytes < PAGE_BYTES
                })?;
                Ok(page)
            });
            let page = page.await?;
            let Some(Line::Row(last, _)) = page.last() else { return Ok(()) };
            start = [&last.0[..], &[0]].concat();
            self.write(page).await?;
        }
    }
}

struct Reader<R> {
    from: R,
    hash: Xxh3,
    number: u64,
}

impl<R: AsyncBufRead + Unpin> Reader<R> {
    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::InvalidData, format!("line {} of the export {problem}", self.number))
    }

    /// `None` at the end of the file.
    async fn text(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let mut line = Vec::new();
            self.number += 1;
            if (&mut self.from)
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line)
                .await
                .map_err(file_failed)?
                == 0
            {
                return Ok(None);
            }
            let text = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&line).trim_ascii();
            if !text.is_empty() {
                return Ok(Some(text.to_vec()));
            }
        }
    }

    /// `None` after the last, if all is as it was written.
    async fn next(&mut self) -> Result<Option<Line>> {
        let text = self
            .text()
            .await?
            .ok_or_else(|| self.damaged("is missing, so the file has been cut short"))?;
        let line = serde_json::from_slice(&text).map_err(|cause| {
            self.damaged(format_args!(
                "is damaged, or not from `sea-streamer state export` of this version ({:?} error)",
                cause.classify()
            ))
        })?;
        match line {
            Line::End(hash) if hash != format!("{:016x}", self.hash.digest()) => {
                Err(self.damaged("shows that the file has been changed"))
            }
            Line::End(_) if self.text().await?.is_some() => Err(self.damaged("follows its end")),
            Line::End(_) => Ok(None),
            line => {
                self.hash.update(&text);
                Ok(Some(line))
            }
        }
    }
}

impl StoredState {
    /// Writes the rows, the positions that they belong to, and the records that are on their way through
    /// repartitionings. Stop the application first: if it commits meanwhile, this fails with
    /// [`ErrorKind::GroupInUse`], and leaves a file that cannot be imported.
    pub async fn export(&self, to: impl AsyncWrite + Unpin) -> Result<()> {
        let (manifest, disk) = (self.manifest().await?, TaskCopy::disk().await?);
        let (mut writer, session) =
            (Writer { to, hash: Xxh3::new() }, self.0.session().read_only());
        // Tasks may have been frozen for a split that has not begun.
        let generation = manifest.generation + 1;
        let exported = Box::new(Manifest { growth: None, generation, ..manifest.clone() });
        writer
            .write([Line::State {
                version: FORMAT,
                group: self.0.group.clone(),
                manifest: exported,
            }])
            .await?;

        let (mut versions, mut cursors) = (Vec::new(), BTreeMap::new());
        let shards = |stream: &String| {
            Vec::from_iter(ShardId::all(&stream.into(), manifest.shards_of(stream).unwrap_or(1)))
        };
        for names in manifest.tasks.chunks(TASKS_AT_ONCE) {
            for (name, mut task) in names.iter().zip(open_all(&session, names).await?) {
                let copy = TaskCopy::of(&mut task, &disk).await?;
                versions.push(copy.version);
                let Some(checkpoint) = &copy.checkpoint else { continue };
                for (stream, index) in
                    checkpoint.inputs.keys().filter_map(|shard| shard.rsplit_once('/'))
                {
                    let shard = ShardId::new(stream, index.parse().unwrap_or(0));
                    cursors.insert(shard.clone(), cursor_in(checkpoint, &shard)?);
                }
                writer.write([Line::Task(name.clone())]).await?;
                writer.write_rows(&copy).await?;
                writer.write(copy.checkpoint.map(Line::Checkpoint)).await?;
            }
        }
        for stream in &manifest.repartitions {
            let from = shards(stream)
                .into_iter()
                .map(|shard| (shard.clone(), cursors.remove(&shard).flatten()));
            let mut scan = unread(&*self.0.server.backend(), from.collect()).await?;
            while let messages = scan.next().await?
                && !messages.is_empty()
            {
                let wanted = messages
                    .iter()
                    .filter(|it| !matches!(Envelope::open(it), Ok((Envelope::End, _))));
                writer.write(wanted.map(Line::from).collect::<Vec<_>>()).await?;
            }
        }

        let (mut has_changed, mut versions) =
            (self.0.read().await? != Some(manifest.clone()), versions.into_iter());
        for names in manifest.tasks.chunks(TASKS_AT_ONCE) {
            for (mut task, version) in
                open_all(&session, names).await?.into_iter().zip(&mut versions)
            {
                has_changed |= !task.rows_after(version).await?.is_empty();
            }
        }
        if has_changed {
            let problem = format!(
                "group {:?} has committed during the export; stop it, and export again",
                self.0.group
            );
            return Err(Error::new(ErrorKind::GroupInUse, problem));
        }
        writer.write([Line::End(format!("{:016x}", writer.hash.digest()))]).await?;
        writer.to.flush().await.map_err(file_failed)
    }

    /// Gives this server an exported state, with which the application goes on where it was in its inputs.
    /// If it `has_new_inputs`, it reads those from their beginnings: streams of the same names that have
    /// only what it has yet to process.
    ///
    /// The group must be the exported one, and have no state here. No application starts on an import that
    /// has failed; do it again, or reset.
    pub async fn import(
        &self,
        from: impl AsyncBufRead + Unpin,
        has_new_inputs: bool,
    ) -> Result<()> {
        let mut reader = Reader { from, hash: Xxh3::new(), number: 0 };
        let manifest = match reader.next().await? {
            Some(Line::State { version: FORMAT, group, manifest })
                if manifest.version <= VERSION =>
            {
                if group != self.0.group {
                    return Err(wrong(format!(
                        "the export is of group {group:?}, whose name has to stay"
                    )));
                }
                let skips = if has_new_inputs { Vec::new() } else { manifest.skips.clone() };
                Manifest { skips, ..*manifest }
            }
            _ => {
                return Err(reader.damaged("is not the beginning of one, or is of a newer version"));
            }
        };
        if self.0.read().await?.is_some_and(|found| found.is_being_reset) {
            self.0.reset().await?;
        }
        let unfinished = Some(Manifest { is_being_reset: true, ..manifest.clone() });
        let begin = |stored: &mut Option<Manifest>| {
            if stored.is_some() && *stored != unfinished {
                let problem =
                    format!("group {:?} has state here already; reset it first", self.0.group);
                return Err(Error::new(ErrorKind::AlreadyExists, problem)
                    .with_server(self.0.server.server()));
            }
            stored.clone_from(&unfinished);
            Ok(())
        };
        self.0.update(begin).await?;
        for stream in &manifest.repartitions {
            self.0
                .ensure_repartition(&stream.into(), manifest.shards_of(stream).unwrap_or(1))
                .await?;
        }
        self.import_lines(&mut reader, &manifest, has_new_inputs).await?;
        self.0.update(|stored| Ok(stored.replace(manifest.clone()))).await.map(drop)
    }

    async fn import_lines(
        &self,
        reader: &mut Reader<impl AsyncBufRead + Unpin>,
        manifest: &Manifest,
        has_new_inputs: bool,
    ) -> Result<()> {
        let session = self.0.session();
        let (mut task, mut sender) = (None, session.open_task(NAME).await?);
        let (mut rows, mut records, mut bytes) = (Vec::new(), Vec::new(), 0);
        while let Some(line) = reader.next().await? {
            match (line, &mut task) {
                (Line::Task(name), None) if manifest.tasks.contains(&name) => {
                    task = Some(session.open_task(&name).await?)
                }
                (Line::Row(key, value), Some(_)) => {
                    bytes += 256 + key.0.len() + value.0.len();
                    rows.push((key.0, Some(value.0)));
                }
                (Line::Checkpoint(mut checkpoint), Some(open)) => {
                    checkpoint.lineage = Lineage::default().with_new_epoch(0);
                    for (shard, place) in &mut checkpoint.inputs {
                        let stream = shard.rsplit_once('/').map(|(stream, _)| stream);
                        if has_new_inputs
                            || manifest.repartitions.iter().any(|it| Some(it.as_str()) == stream)
                        {
                            place.position.clear();
                        }
                    }
                    write(open, std::mem::take(&mut rows), Some(&checkpoint)).await?;
                    (task, bytes) = (None, 0);
                }
                (Line::Message { stream, shard, key, payload, headers }, None)
                    if manifest.repartitions.contains(&stream) =>
                {
                    let headers = headers
                        .into_iter()
                        .map(|(name, value)| Header::new(name, value.map(|it| it.0)));
                    let record = Record::new(payload.0).with_shard(shard).with_headers(headers);
                    let record = key.into_iter().fold(record, |record, key| record.with_key(key.0));
                    bytes += 256 + record.size();
                    records.push((stream, record));
                }
                _ => return Err(reader.damaged("is out of place")),
            }
            if bytes >= PAGE_BYTES {
                match &mut task {
                    Some(task) => write(task, std::mem::take(&mut rows), None).await?,
                    None => send(&mut sender, &mut records).await?,
                }
                bytes = 0;
            }
        }
        send(&mut sender, &mut records).await
    }
}

async fn send(task: &mut Task, records: &mut Vec<(String, Record)>) -> Result<()> {
    let mut transaction = task.begin();
    records.drain(..).try_for_each(|(stream, record)| transaction.send(stream, record))?;
    transaction.commit().await.map(drop)
}
