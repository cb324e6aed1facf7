//! Opens a database, and writes to none that is not ours, unless a table sink names it.

use std::{fs, io, path::Path, time::Duration};

use rusqlite::{ErrorCode, OpenFlags, config::DbConfig};
use sea_streamer_types::{Error, ErrorKind};

use crate::{
    Durability,
    connection::Connection,
    failure::{Failure, Outcome},
    location::Location,
};

/// "SeaS".
const APPLICATION_ID: i64 = 0x5365_6153;
const SCHEMA_VERSION: i64 = 1;
const SCHEMA: &str = include_str!("schema.sql");

fn refused<T>(kind: ErrorKind, why: impl Into<String>) -> Outcome<T> {
    Err(Error::new(kind, why).into())
}

fn io_failure(cause: io::Error) -> Failure {
    Error::new(ErrorKind::Backend, "cannot reach the file").with_source(cause.to_string()).into()
}

/// A connection, and which file it has.
pub(crate) struct Opened {
    connection: Connection,
    inode: Option<(u64, u64)>,
}

impl std::ops::Deref for Opened {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Opened {
    /// A file that has been removed still takes writes, which nobody could ever read.
    pub(crate) fn check_is_in_place(&self, location: &Location) -> Outcome<()> {
        match inode(location) == self.inode {
            true => Ok(()),
            false => refused(ErrorKind::NotFound, "the file was deleted or replaced while in use"),
        }
    }
}

fn inode(location: &Location) -> Option<(u64, u64)> {
    match location {
        #[cfg(unix)]
        Location::File(path, _) => {
            use std::os::unix::fs::MetadataExt;
            fs::metadata(path).ok().map(|found| (found.dev(), found.ino()))
        }
        // Elsewhere, an open file cannot be removed.
        _ => None,
    }
}

/// `None` if there is nothing yet and `may_create` is not set.
pub(crate) fn open(location: &Location, may_create: bool) -> Outcome<Option<Opened>> {
    let Location::File(path, options) = location else {
        let mut db = Connection::new(rusqlite::Connection::open_in_memory()?);
        initialise(&mut db, false)?;
        return Ok(Some(Opened { connection: db, inode: inode(location) }));
    };
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => {
            return refused(ErrorKind::InvalidData, "the path is not a file");
        }
        Ok(found) if found.permissions().readonly() => {
            return refused(ErrorKind::Unauthorized, "the file is read-only");
        }
        // SQLite takes a file of one byte for an empty one, and would overwrite it.
        Ok(found) if found.len() == 1 => {
            return refused(ErrorKind::InvalidData, "the file is not a database");
        }
        Ok(_) => {}
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(io_failure(error)),
        Err(_) if !may_create => return Ok(None),
        Err(_) => path.parent().map_or(Ok(()), fs::create_dir_all).map_err(io_failure)?,
    }
    let had_log = has_write_ahead_log(path);
    let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    flags.set(OpenFlags::SQLITE_OPEN_CREATE, may_create);
    let mut db = rusqlite::Connection::open_with_flags(path, flags)?;
    // SQLite's own handler backs off so far that busy writers could starve a lease's renewal.
    db.busy_handler(Some(|tries: i32| {
        std::thread::sleep(Duration::from_millis(1));
        tries < 500
    }))?;
    if db.is_readonly("main")? {
        return refused(ErrorKind::Unauthorized, "the file is read-only");
    }
    // Closing would otherwise move another application's log into its file.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_log)?;
    let mut db = Connection::new(db);
    let owner = owner(&mut db, options.may_be_guest)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    if owner == Owner::Nobody && !may_create {
        return Ok(None);
    }

    let synchronous = if options.durability == Durability::Power { "FULL" } else { "NORMAL" };
    db.execute_batch(&format!(
        "PRAGMA synchronous = {synchronous}; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 67108864;"
    ))?;
    db.query_row("PRAGMA journal_mode = WAL", [], |_| Ok(()))?;
    if owner != Owner::Us {
        initialise(&mut db, options.may_be_guest)?;
    }
    db.set_prepared_statement_cache_capacity(64);
    Ok(Some(Opened { connection: db, inode: inode(location) }))
}

fn has_write_ahead_log(path: &Path) -> bool {
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    Path::new(&log).exists()
}

#[derive(PartialEq)]
enum Owner {
    Nobody,
    /// It has our tables, alone or as a guest.
    Us,
    Another,
}

/// Refuses another application's database, unless we may be its guest.
fn owner(db: &mut Connection, may_be_guest: bool) -> Outcome<Owner> {
    let marks = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema),
                        EXISTS (SELECT 1 FROM sqlite_schema WHERE name = 'sea_streamer_version')
                 FROM pragma_application_id, pragma_user_version";
    match db.query_row(marks, [], |row| <(i64, i64, i64, bool)>::try_from(row)) {
        Ok((0, 0, 0, _)) => Ok(Owner::Nobody),
        Ok((APPLICATION_ID, ..)) => check_version(db).map(|()| Owner::Us),
        Ok((.., true)) => {
            db.is_guest = true;
            check_version(db).map(|()| Owner::Us)
        }
        Ok(_) if may_be_guest => Ok(Owner::Another),
        Ok(_) => refused(
            ErrorKind::InvalidData,
            "the database belongs to another application; use a file of its own",
        ),
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::NotADatabase) => {
            refused(ErrorKind::InvalidData, "the file is not a database")
        }
        Err(error) => Err(error.into()),
    }
}

/// A guest leaves `user_version` to the file's owner, whose migrations may go by it.
pub(crate) fn check_version(db: &Connection) -> Outcome<()> {
    let sql = if db.is_guest {
        "SELECT version FROM sea_streamer_version"
    } else {
        "PRAGMA user_version"
    };
    match db.query_row(sql, [], |row| row.get(0))? {
        SCHEMA_VERSION => Ok(()),
        version => refused(
            ErrorKind::Unsupported,
            format!("the database has the newer schema version {version}; upgrade this program"),
        ),
    }
}

fn initialise(db: &mut Connection, may_be_guest: bool) -> Outcome<()> {
    db.execute_batch("BEGIN IMMEDIATE")?;
    // Another process may have been quicker.
    let marks = match owner(db, may_be_guest)? {
        Owner::Us => return Ok(db.execute_batch("COMMIT")?),
        Owner::Nobody => format!(
            "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {SCHEMA_VERSION}"
        ),
        Owner::Another => {
            db.is_guest = true;
            format!("CREATE TABLE sea_streamer_version AS SELECT {SCHEMA_VERSION} AS version")
        }
    };
    Ok(db.execute_batch(&format!("{}{marks}; COMMIT", db.with_our_names(SCHEMA)))?)
}
