use sea_streamer_types::backend::{Cursor, REMEMBERED_VERSIONS};

use super::prelude::*;

async fn open(fixture: &Fixture, application: &str, task: &str, stream: &str) -> Task {
    soon(fixture.open_task(application, task, TaskOptions::new().stream(stream))).await.unwrap()
}

/// Names of streams that one transaction may write, even in a Redis cluster.
fn joint_names(fixture: &Fixture) -> [String; 2] {
    let tagged = ["a", "b"].map(|name| unique_name(&format!("{{joint}}{name}")));
    let is_legal = fixture.backend().check_stream(&tagged[0].as_str().into()).is_ok();
    if is_legal { tagged } else { ["a", "b"].map(unique_name) }
}

/// Sends `number`, and stores it under the key `last`.
async fn commit(task: &mut Task, stream: &str, number: u32) -> Result<Option<u64>> {
    let mut transaction = task.begin();
    transaction.send(stream, number.to_string())?;
    transaction.put("last", number.to_string())?;
    transaction.commit().await
}

async fn last(task: &mut Task) -> Option<Bytes> {
    task.table().await.unwrap().remove(&b"last"[..])
}

pub async fn a_commit_writes_several_streams_and_the_table(fixture: &Fixture) {
    let ([a, b], application) = (joint_names(fixture), unique_name("app"));
    let mut consumer = fixture.consumer(&[&a, &b], options()).await.unwrap();
    let mut task = fixture
        .open_task(&application, "task", TaskOptions::new().stream(&a).shards(&b, 3))
        .await
        .unwrap();
    let keyed = Record::new("1").with_key("key").with_header("name", "value");
    let mut transaction = task.begin();
    transaction.send(&a, "0").unwrap();
    transaction.send(&b, keyed.clone()).unwrap();
    for (key, value) in
        [(&b"\xff\n"[..], ""), (b"gone", "soon"), (b"kept", "old"), (b"kept", "new")]
    {
        transaction.put(key, value).unwrap();
    }
    transaction.delete("gone").unwrap();
    transaction.commit().await.unwrap();

    let mut messages = take(&mut consumer, 2).await;
    messages.sort_by(|x, y| x.stream().cmp(y.stream()));
    assert_eq!(numbers(&messages), [0, 1]);
    assert_eq!(
        (messages[1].shard(), messages[1].headers()),
        (shard_for_key(b"key", 3), keyed.headers())
    );
    let table = open(fixture, &application, "task", &a).await.table().await.unwrap();
    let rows: Vec<_> = table.iter().map(|(key, value)| (&key[..], &value[..])).collect();
    assert_eq!(rows, [(&b"kept"[..], &b"new"[..]), (b"\xff\n", b"")]);
}

pub async fn an_aborted_or_failed_transaction_writes_nothing(fixture: &Fixture) {
    let stream = fixture.new_stream(1).await;
    let mut consumer = fixture.reader(&stream, options()).await;
    let mut task = open(fixture, &unique_name("app"), "task", &stream).await;
    for is_aborted in [true, false] {
        let mut transaction = task.begin();
        transaction.send(&stream, "9").unwrap();
        transaction.put("last", "9").unwrap();
        transaction.send(&stream, Record::new("9").with_shard(1)).unwrap();
        match is_aborted {
            true => transaction.abort(),
            false => assert_fails(transaction.commit().await, ErrorKind::NotFound, "no shard 1"),
        }
    }
    assert_eq!(last(&mut task).await, None);
    commit(&mut task, &stream, 0).await.unwrap();
    assert_eq!(numbers(&take(&mut consumer, 1).await), [0]);
}

pub async fn opening_a_task_fences_its_earlier_holder_and_no_other_task(fixture: &Fixture) {
    let (stream, application) = (fixture.new_stream(1).await, unique_name("app"));
    let mut consumer = fixture.reader(&stream, options()).await;
    let (mut earlier, mut other) = (
        open(fixture, &application, "task", &stream).await,
        open(fixture, &application, "other", &stream).await,
    );
    commit(&mut earlier, &stream, 0).await.unwrap();

    let mut later = open(fixture, &application, "task", &stream).await;
    for _ in 0..2 {
        assert_fails(commit(&mut earlier, &stream, 9).await, ErrorKind::Fenced, "later holder");
    }
    assert_eq!((last(&mut later).await, last(&mut other).await), (Some("0".into()), None));
    commit(&mut later, &stream, 1).await.unwrap();
    commit(&mut other, &stream, 2).await.unwrap();
    assert_eq!(numbers(&take(&mut consumer, 3).await), [0, 1, 2]);
}

pub async fn a_table_is_read_in_pages_from_a_version(fixture: &Fixture) {
    let mut task = open(fixture, &unique_name("app"), "task", "unwritten").await;
    let mut transaction = task.begin();
    (0..3000).for_each(|number| transaction.put(number.to_string(), vec![b'x'; 1000]).unwrap());
    let version = transaction.commit().await.unwrap().unwrap();
    assert_eq!(task.begin().commit().await.unwrap(), None);

    let mut transaction = task.begin();
    transaction.delete("7").unwrap();
    transaction.put("8", "new").unwrap();
    let newest = transaction.commit().await.unwrap().unwrap();

    assert!((1..3000).contains(&task.rows_after(0).await.unwrap().len()));
    assert_eq!(task.table().await.unwrap().len(), 2999);
    let changed = task.rows_after(version).await.unwrap();
    let rows: Vec<_> = changed.iter().map(|row| (row.key.clone(), row.value.clone())).collect();
    assert_eq!(rows, [("7".into(), None), ("8".into(), Some("new".into()))]);
    assert_eq!((changed[1].version, task.rows_after(newest).await.unwrap()), (newest, Vec::new()));
}

pub async fn a_deletion_is_reported_unless_it_is_behind_the_horizon(fixture: &Fixture) {
    let mut task = open(fixture, &unique_name("app"), "task", "unwritten").await;
    let mut commit = async |keys: std::ops::Range<u64>, is_kept: bool| {
        let mut transaction = task.begin();
        for key in keys.map(|key| key.to_string()) {
            if is_kept { transaction.put(key, "") } else { transaction.delete(key) }.unwrap();
        }
        transaction.commit().await.unwrap().unwrap()
    };
    let copied = commit(0..2, true).await;
    commit(0..1, false).await;
    let recent = commit(2..2 + REMEMBERED_VERSIONS, true).await;
    commit(2..3, false).await;
    commit(3..4, true).await;

    let (horizon, next) =
        (task.horizon().await.unwrap(), task.rows_after(copied).await.unwrap().remove(0));
    assert_eq!(next.key == "0" && next.value.is_none(), horizon <= copied);
    assert!(horizon <= recent);
    assert_eq!(task.rows_after(recent).await.unwrap()[0].value, None);
    assert_eq!(task.table().await.unwrap().len() as u64, REMEMBERED_VERSIONS);
}

pub async fn a_recreated_stream_has_another_identity(fixture: &Fixture) {
    let (stream, backend) = (StreamName::from(fixture.new_stream(1).await), fixture.backend());
    let first = backend.stream_identity(&stream).await.unwrap();
    assert_eq!(backend.stream_identity(&stream).await.unwrap(), first);
    fixture.delete_stream(&stream).await.unwrap();
    fixture.create_stream(&stream, StreamOptions::new()).await.unwrap();
    assert_ne!(backend.stream_identity(&stream).await.unwrap(), first);
}

pub async fn a_mirror_group_refuses_a_reset_and_resumes_at_a_checkpoint(fixture: &Fixture) {
    let (stream, group) = (fixture.new_stream(1).await, unique_name("group"));
    fixture.send_numbers(&stream, 0..5).await;
    let mut consumer = fixture.reader(&stream, options().group(&group).mirror(true)).await;
    let messages = take(&mut consumer, 5).await;
    consumer.resume_at(messages[0].shard_id(), Some(Cursor::after(&messages[2])));
    assert_eq!(numbers(&take(&mut consumer, 2).await), [3, 4]);
    consumer.close().await.unwrap();

    assert_eq!(lag(fixture, &group).await, 2);
    let reset = fixture.reset_group(&group, &[&stream], Position::Earliest).await;
    assert_fails(reset, ErrorKind::Unsupported, "sea-streamer reset");
    assert_fails(fixture.delete_group(&group).await, ErrorKind::Unsupported, "sea-streamer reset");
}

pub async fn tasks_that_commit_together_are_fenced_and_refused_alone(fixture: &Fixture) {
    let (application, stream) = (unique_name("app"), fixture.new_stream(1).await);
    let options = TaskOptions::new().stream(&*stream);
    let session = internal::Session::new(fixture.backend(), &application, options.clone());
    let mut tasks = Vec::new();
    for number in 0..6 {
        tasks.push(session.open_task(&number.to_string()).await.unwrap());
    }
    let mut usurper = fixture.open_task(&application, "2", options).await.unwrap();

    for round in 0..2 {
        let commit = async |(number, task): (u32, &mut Task)| {
            let mut transaction = task.begin();
            let shard = u32::from(number == 4 && round == 0);
            transaction
                .send(&*stream, Record::new((10 * round + number).to_string()).with_shard(shard))
                .unwrap();
            (0..=number)
                .for_each(|row| transaction.put(row.to_string(), round.to_string()).unwrap());
            transaction.commit().await.map_err(|error| error.kind()).err()
        };
        let refusals = futures::future::join_all((0..).zip(&mut tasks).map(commit)).await;
        let no_such_shard = (round == 0).then_some(ErrorKind::NotFound);
        assert_eq!(refusals, [None, None, Some(ErrorKind::Fenced), None, no_such_shard, None]);
    }
    let written = numbers(&fixture.read_to_end(&stream, earliest()).await);
    assert_eq!(sorted(written), [0, 1, 3, 5, 10, 11, 13, 14, 15]);
    assert!(usurper.table().await.unwrap().is_empty());
    for number in [0, 5] {
        let rows = tasks[number].table().await.unwrap();
        assert_eq!(rows.into_values().collect::<Vec<_>>(), vec!["1"; number + 1]);
    }
}
