//! The local copy under seeded damage: it gives the rows of a committed version, or none, or an error.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use fastrand::Rng;
use sea_streamer_types::{Bytes, Result};

use super::{Changes, Disk, Local};

const PAGE: usize = 4096;
const HEADER: usize = 320;
/// With none, every read goes to the file.
const NO_CACHE: usize = 0;

type Contents = BTreeMap<Bytes, Bytes>;

fn file_in(directory: &Path) -> PathBuf {
    directory.join("state-1.0.redb")
}

fn task(disk: &Arc<Disk>) -> Local {
    futures::executor::block_on(disk.claim("task"))
}

fn contents(disk: &Disk) -> Result<Contents> {
    let mut rows = Contents::new();
    disk.snapshot("task")?.scan(b"", b"\xff", |key, value| {
        rows.insert(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
        true
    })?;
    Ok(rows)
}

/// Commits some changes, among them values of several pages, and makes them to `rows` too.
fn change(disk: &Arc<Disk>, rows: &mut Contents, random: &mut Rng) -> Result<()> {
    let mut changes = Changes::new();
    for _ in 0..200 {
        let length = if random.u8(..100) == 0 { 3 * PAGE } else { random.usize(..100) };
        let value = (random.u8(..10) > 0).then(|| vec![random.u8(..); length].into());
        changes.insert(format!("key {}", random.u32(..600)).into(), value);
    }
    task(disk).apply(&changes)?;
    for (key, value) in changes {
        match value {
            Some(value) => rows.insert(key, value),
            None => rows.remove(&key),
        };
    }
    Ok(())
}

/// A file as a crash leaves it and as a clean stop does, and the versions that it has had.
struct History {
    crashed: Vec<u8>,
    closed: Vec<u8>,
    versions: Vec<Contents>,
}

impl History {
    const SYNCED: usize = 4;

    fn new() -> Self {
        let (directory, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
        let disk = Disk::in_directory(directory.path(), NO_CACHE).unwrap();
        let (mut rows, mut versions) = (Contents::new(), vec![Contents::new()]);
        for version in 1..=Self::SYNCED + 2 {
            change(&disk, &mut rows, &mut random).unwrap();
            versions.push(rows.clone());
            if version <= Self::SYNCED {
                disk.sync().unwrap();
            }
        }
        let crashed = fs::read(file_in(directory.path())).unwrap();
        drop(disk);
        Self { crashed, closed: fs::read(file_in(directory.path())).unwrap(), versions }
    }
}

/// Flips a bit, zeroes a page, puts one page in another's place, or cuts the end off.
fn damage(bytes: &mut Vec<u8>, random: &mut Rng) {
    let used: Vec<_> = (0..bytes.len() / PAGE)
        .map(|page| page * PAGE)
        .filter(|&start| bytes[start..start + PAGE] != [0; PAGE])
        .collect();
    let [page, other] = [(); 2].map(|()| used[random.usize(..used.len())]);
    match random.u8(..8) {
        0 | 1 => bytes[random.usize(..HEADER)] ^= 1 << random.u8(..8),
        // A page begins with its kind and its offsets.
        2 => bytes[page + random.usize(..16)] ^= 1 << random.u8(..8),
        3 | 4 => bytes[page + random.usize(..PAGE)] ^= 1 << random.u8(..8),
        5 => bytes[page..page + PAGE].fill(0),
        6 => bytes.copy_within(other..other + PAGE, page),
        _ => bytes.truncate(page + random.usize(..2) * random.usize(..PAGE)),
    }
}

#[test]
fn a_crash_or_a_stop_is_no_damage() {
    let (history, directory) = (History::new(), tempfile::tempdir().unwrap());
    let last = history.versions.len() - 1;
    for (bytes, oldest) in [(&history.crashed, History::SYNCED), (&history.closed, last)] {
        fs::write(file_in(directory.path()), bytes).unwrap();
        let disk = Disk::in_directory(directory.path(), NO_CACHE).unwrap();
        let (mut rows, mut random) = (contents(&disk).unwrap(), Rng::with_seed(2));
        assert!(history.versions[oldest..].contains(&rows));
        // The file grows, shrinks and uses its pages again.
        for round in 1..=30 {
            change(&disk, &mut rows, &mut random).unwrap();
            assert!(contents(&disk).unwrap() == rows);
            if round % 10 == 0 {
                task(&disk).wipe().unwrap();
                rows.clear();
            }
            if round % 3 == 0 {
                disk.sync().unwrap();
            }
        }
    }
}

#[test]
fn a_file_damaged_between_runs_opens_as_a_committed_version_or_empty() {
    let (history, directory) = (History::new(), tempfile::tempdir().unwrap());
    let mut rebuilt = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let mut bytes = if random.bool() { &history.crashed } else { &history.closed }.clone();
        damage(&mut bytes, &mut random);
        fs::write(file_in(directory.path()), bytes).unwrap();
        let disk = Disk::in_directory(directory.path(), NO_CACHE).unwrap();
        let mut rows = contents(&disk).unwrap();
        assert!(history.versions.contains(&rows), "seed {seed}");
        rebuilt += u32::from(rows.is_empty());
        change(&disk, &mut rows, &mut random).unwrap();
        assert!(contents(&disk).unwrap() == rows, "seed {seed}");
    }
    assert!(rebuilt > 50, "only {rebuilt} cases hit anything");
}

#[test]
fn damage_during_a_run_is_an_error_and_the_next_start_begins_afresh() {
    let (history, directory) = (History::new(), tempfile::tempdir().unwrap());
    let (path, mut found) = (file_in(directory.path()), 0);
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        fs::write(&path, &history.closed).unwrap();
        let disk = Disk::in_directory(directory.path(), NO_CACHE).unwrap();
        let mut rows = history.versions.last().unwrap().clone();
        // Some pages are then as they were at opening, and some have been written since.
        if random.bool() {
            change(&disk, &mut rows, &mut random).unwrap();
        }
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes, &mut random);
        let mut file = File::options().write(true).open(&path).unwrap();
        file.write_all(&bytes).and_then(|()| file.set_len(bytes.len() as u64)).unwrap();

        let mut work = || {
            if random.bool() {
                change(&disk, &mut rows, &mut random)?;
                disk.sync()?;
            }
            contents(&disk).map(|read| assert!(read == rows, "seed {seed}"))
        };
        let Err(error) = work() else { continue };
        found += 1;
        for error in [error, disk.sync().unwrap_err()] {
            assert!(error.to_string().contains("starting again rebuilds the copy"), "{error}");
        }
        drop(disk);
        let disk = Disk::in_directory(directory.path(), NO_CACHE).unwrap();
        assert!(contents(&disk).unwrap().is_empty(), "seed {seed}");
    }
    assert!(found > 30, "only {found} cases hit anything");
}

#[test]
fn a_file_in_use_is_left_alone_even_if_it_looks_damaged() {
    let (directory, mut rows) = (tempfile::tempdir().unwrap(), Contents::new());
    let first = Disk::in_directory(directory.path(), NO_CACHE).unwrap();
    change(&first, &mut rows, &mut Rng::with_seed(3)).unwrap();
    let mut file = File::options().write(true).open(file_in(directory.path())).unwrap();
    file.seek(SeekFrom::Start(1)).and_then(|_| file.write_all(b"junk")).unwrap();

    let second = Disk::in_directory(directory.path(), NO_CACHE).unwrap();
    assert!(contents(&second).unwrap().is_empty() && contents(&first).unwrap() == rows);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 2);
}
