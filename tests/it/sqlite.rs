//! What is particular to files: crashes, strangers' files, locks and full disks.

use std::{
    collections::HashSet,
    fs::{self, File},
    path::Path,
    process::Command,
    time::Duration,
};

use rusqlite::Connection;
use sea_streamer::*;

use crate::support::*;

fn shell(file: &str, sql: &str) -> String {
    Command::new("sqlite3").args([file, sql]).output_for("").text()
}

fn url_of(file: &str) -> String {
    format!("sqlite://{file}/s")
}

#[test]
fn the_file_is_made_at_the_first_write_and_never_by_reading() {
    let directory = tempfile::tempdir().unwrap();
    let run = |arguments: &[&str]| {
        let mut command = sea(arguments);
        command.current_dir(&directory);
        command
    };
    let url = "sqlite://data/app.db/orders";
    run(&["consume", url, "--until", "end"]).output_for("").failed_with("does not exist");
    assert_eq!(run(&["stream", "list", "sqlite://data/app.db"]).output_for("").text(), "");
    run(&["produce", url]).output_for("").text();
    let grouped = format!("{url}?group=g");
    let mut waiting = [run(&["consume", url]).start(), run(&["consume", &grouped]).start()];
    wait_until(|| waiting.iter().all(|consumer| consumer.stderr().contains("waiting for it")));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

    for text in ["first", "second"] {
        run(&["produce", url]).output_for(text).text();
        waiting.iter_mut().for_each(|consumer| assert_eq!(consumer.line(), text));
    }
}

#[test]
fn the_sqlite3_shell_reads_the_messages_from_the_main_file_alone() {
    let (file, copy) = (sqlite_path(), sqlite_path());
    sea(&["produce", &url_of(&file), "--key-field", "id", "--header", "a=b"])
        .output_for("{\"id\":7}\n")
        .text();
    fs::copy(&file, &copy).unwrap();
    let sql = "SELECT stream, shard, sequence, CAST(key AS TEXT), headers ->> '$[0][1]', CAST(payload AS TEXT) FROM messages;
               PRAGMA user_version; PRAGMA journal_mode";
    assert_eq!(shell(&copy, sql), "s|0|0|7|b|{\"id\":7}\n1\nwal\n");
}

#[test]
fn files_that_are_not_ours_to_write_are_refused_and_untouched() {
    let ours = |file: &str| sea(&["produce", &url_of(file)]).output_for("a\n").text();
    type Spoil<'a> = &'a dyn Fn(&str);
    let cases: [(Spoil, &str); 6] = [
        (&|file| fs::write(file, "Dear diary,\n".repeat(100)).unwrap(), "not a database"),
        (&|file| fs::write(file, "\n").unwrap(), "not a database"),
        (&|file| _ = shell(file, "CREATE TABLE theirs (x)"), "another application"),
        (
            &|file| _ = shell(file, "PRAGMA journal_mode = WAL; PRAGMA application_id = 7"),
            "another application",
        ),
        (&|file| _ = (ours(file), shell(file, "PRAGMA user_version = 2")), "newer schema"),
        (
            &|file| {
                _ = (ours(file), Command::new("chmod").args(["a-w", file]).output_for("").text())
            },
            "read-only",
        ),
    ];
    for (spoil, cause) in cases {
        let file = sqlite_path();
        spoil(&file);
        let state = || (fs::read(&file).unwrap(), Path::new(&format!("{file}-wal")).exists());
        let before = state();
        for command in ["produce", "consume"] {
            sea(&[command, &url_of(&file)]).output_for("b\n").failed_with(cause).failed_with(&file);
        }
        assert!(state() == before, "{cause}");
    }
}

#[test]
fn a_busy_database_is_waited_for() {
    let file = sqlite_path();
    with(&format!("sqlite://{file}"), async |sqlite| {
        sqlite.send_numbers("s", 0..1).await;
        let lock = Connection::open(&file).unwrap();
        lock.execute_batch("BEGIN IMMEDIATE").unwrap();
        let mut delivery = sqlite.writer("s").await.send("1").await.unwrap();
        assert!(tokio::time::timeout(Duration::from_millis(1500), &mut delivery).await.is_err());
        assert_eq!(sqlite.read_to_end("s", ConsumerOptions::new()).await.len(), 1);
        lock.execute_batch("COMMIT").unwrap();
        assert_eq!(soon(delivery).await.unwrap().sequence(), Some(1.into()));
    });
}

#[test]
fn a_full_disk_fails_the_send_and_keeps_what_was_acknowledged() {
    let (file, producer) = (sqlite_path(), worker(&[]));
    // A limit on the size of files fails a write as a full disk does, and needs no privilege.
    let mut limited = Command::new("bash");
    limited.args(["-c", "set -o pipefail; (trap '' XFSZ; ulimit -f 1000; exec \"$@\") | cat", "-"]);
    limited.arg(producer.get_program()).args(["produce", &url_of(&file), "p"]);
    let acknowledged = limited.output_for("").failed_with("full").stdout;
    assert!(!acknowledged.is_empty());
    assert!(
        sea(&["consume", &url_of(&file), "--until", "end"])
            .output_for("")
            .bytes()
            .starts_with(&acknowledged)
    );
    sea(&["produce", &url_of(&file)]).output_for("room again\n").text();
    assert_eq!(shell(&file, "PRAGMA integrity_check"), "ok\n");
}

#[test]
fn retention_frees_space_for_reuse() {
    let file = sqlite_path();
    with(&format!("sqlite://{file}?durability=process"), async |sqlite| {
        sqlite.create_stream("s", StreamOptions::new().max_messages(1000)).await.unwrap();
        sqlite.send("s", std::iter::repeat_n([b'x'; 1000].as_slice(), 30_000)).await;
    });
    let pages: u32 = shell(&file, "PRAGMA page_count").trim().parse().unwrap();
    assert!(pages * 4096 < 4_000_000, "{pages} pages for 30 MB sent");
    assert_eq!(
        shell(&file, "SELECT count(*) FROM log; SELECT count(*) < 20 FROM times"),
        "1000\n1\n"
    );
}

#[test]
fn compaction_keeps_each_keys_last_message_and_is_no_loss() {
    with("memory://compaction", async |memory| {
        memory.create_stream("s", StreamOptions::new().compact(true)).await.unwrap();
        let mut early = memory.reader("s", ConsumerOptions::new()).await;
        memory
            .send(
                "s",
                (0..100).map(|number| Record::new(number.to_string()).with_key(&[number % 3])),
            )
            .await;
        assert_eq!(
            texts(&memory.read_to_end("s", ConsumerOptions::new()).await),
            ["97", "98", "99"]
        );
        while soon(early.next()).await.unwrap().unwrap().text().unwrap() != "99" {}
    });
}

#[test]
fn a_seek_by_time_finds_the_first_late_enough_message_however_disordered_and_trimmed() {
    with("memory://times", async |memory| {
        let (mut random, mut times) = (fastrand::Rng::with_seed(4), Vec::new());
        for round in 0..30 {
            let batch: Vec<_> =
                (0..random.usize(1..8)).map(|_| round * 3 + random.i64(0..40)).collect();
            memory
                .send(
                    "s",
                    batch
                        .iter()
                        .map(|&time| Record::new("").with_timestamp(Timestamp::from_millis(time))),
                )
                .await;
            times.extend(batch);
        }
        for first in [0, 17, 50, times.len() - 1] {
            memory.trim_stream("s", Position::Sequence((first as u64).into())).await.unwrap();
            for time in 0..140 {
                let expected =
                    (first..times.len()).find(|&place| times[place] >= time).unwrap_or(times.len());
                let found = memory
                    .backend()
                    .locate(&[ShardId::new("s", 0)], Position::Time(Timestamp::from_millis(time)))
                    .await;
                assert_eq!(
                    found.unwrap()[0].next,
                    (expected as u64).into(),
                    "time {time}, trimmed to {first}"
                );
            }
        }
    });
}

#[test]
fn memory_is_shared_by_name() {
    with("memory://one", async |memory| _ = memory.send_numbers("s", 0..2).await);
    with("memory://one", async |memory| {
        assert_eq!(memory.read_to_end("s", ConsumerOptions::new()).await.len(), 2)
    });
    with("memory://two", async |memory| assert!(memory.list_streams().await.unwrap().is_empty()));
}

#[test]
fn fifty_kills_among_six_processes_lose_no_acknowledged_message() {
    let file = sqlite_path();
    let url = format!("{}?shards=4", url_of(&file));
    let [acknowledged, consumed] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let consume = || sea(&["consume", &format!("{url}&group=g&lease=500ms")]);
    let append = |to: &tempfile::NamedTempFile| File::options().append(true).open(to).unwrap();
    let start = |place: usize, life: usize| match place {
        0..4 => worker(&["produce", &url, &format!("p{place}.{life}")])
            .start_writing_to(append(&acknowledged)),
        _ => consume().start_writing_to(append(&consumed)),
    };

    let mut processes: Vec<_> = (0..6).map(|place| start(place, 0)).collect();
    let mut random = fastrand::Rng::with_seed(50);
    for life in 1..=50 {
        let before = acknowledged.as_file().metadata().unwrap().len();
        wait_until(|| acknowledged.as_file().metadata().unwrap().len() > before);
        // This picks the moment of the kill, and waits for nothing.
        std::thread::sleep(Duration::from_millis(random.u64(0..150)));
        let place = random.usize(0..6);
        assert!(!processes[place].has_ended());
        processes[place].signal(rustix::process::Signal::KILL);
        processes[place] = start(place, life);
    }
    drop(processes);
    consume().args(["--until", "end"]).start_writing_to(append(&consumed)).finish().text();

    let stored = sea(&["consume", &url, "--until", "end"]).output_for("").text();
    let [acknowledged, consumed] =
        [acknowledged, consumed].map(|lines| fs::read_to_string(lines).unwrap());
    let set = |lines: &str| lines.lines().map(str::to_owned).collect::<HashSet<_>>();
    println!("{} acknowledged, {} stored", acknowledged.lines().count(), stored.lines().count());
    assert_eq!(set(&stored).len(), stored.lines().count());
    assert!(set(&acknowledged).is_subset(&set(&stored)) && set(&stored).is_subset(&set(&consumed)));
    assert_eq!(shell(&file, "PRAGMA integrity_check"), "ok\n");
}

#[test]
fn a_file_that_is_removed_while_in_use_fails_its_users() {
    let file = sqlite_path();
    let (mut produce, mut consume) = (
        sea(&["produce", &url_of(&file)]).start(),
        sea(&["consume", &url_of(&file), "--from", "earliest"]).start(),
    );
    produce.write("kept\n");
    assert_eq!(consume.line(), "kept");
    fs::remove_file(&file).unwrap();
    produce.write("next\n");
    drop(produce.take_stdin());
    consume.finish().failed_with("deleted or replaced");
    // A producer that was idle has closed the old file, and rightly makes a new one.
    let produced = produce.finish();
    assert!(produced.stderr.contains("deleted or replaced") || Path::new(&file).exists());
}

#[test]
fn retention_by_age_goes_by_arrival() {
    with("memory://age", async |memory| {
        memory
            .create_stream("s", StreamOptions::new().max_age(Duration::from_secs(3600)))
            .await
            .unwrap();
        memory.send("s", [Record::new("backfill").with_timestamp(Timestamp::from_millis(1))]).await;
        assert_eq!(texts(&memory.read_to_end("s", ConsumerOptions::new()).await), ["backfill"]);
    });
}
