//! Queries across instances, and windows that close or stay without a record.

use std::io::{Read, Write};

use sea_streamer::{codec::*, topology::*, *};
use sea_streamer_testkit::eventually;

use super::{at, ms, shown, text};
use crate::{support::*, years::on_site};

on_each_server!(each_instance_knows_where_the_other_has_a_key);

fn each_instance_knows_where_the_other_has_a_key(server: &str) {
    on_site(server, 4, async |site| {
        let topology = Topology::new();
        topology.stream(site.numbers()).key_by(|n| *n).count("counts").to(site.url("out"), Json);
        let [(first, leave, left), (second, stop, stopped)] =
            ["http://first:1/", "second:2"].map(|address| {
                let (stop, application) =
                    (CancellationToken::new(), site.application(&topology).advertise(address));
                let application =
                    application.input_options(ConsumerOptions::new()).shutdown_on(stop.clone());
                (application.state_reader(), stop, tokio::spawn(application.run()))
            });
        site.fixture.send_numbers(&site.name("in"), 0..20).await;
        let at = |address: &str| Location::Elsewhere(Some(address.into()));
        eventually(async || {
            let mut here = [0, 0];
            for key in 0..20 {
                let (holder, other, address) = match first.locate("counts", key).await {
                    Ok(Location::Here) => (0, &second, at("http://first:1/")),
                    _ => (1, &first, at("second:2")),
                };
                let refusal = other.get_by::<u64>("counts", key).await.err();
                let count =
                    [&first, &second][holder].get_by::<u64>("counts", key).await.ok().flatten();
                here[holder] += usize::from(
                    count == Some(1) && refusal.is_some_and(|it| it.cause_as() == Some(&address)),
                );
            }
            here[0] > 0 && here[1] > 0 && here[0] + here[1] == 20
        })
        .await;
        leave.cancel();
        soon(left).await.unwrap().unwrap();
        eventually(async || {
            second.locate_all("counts").await.unwrap() == [const { Location::Here }; 4]
        })
        .await;
        stop.cancel();
        soon(stopped).await.unwrap().unwrap();
    });
}

#[test]
fn a_task_that_is_not_yet_up_to_date_is_restoring_and_not_elsewhere() {
    on_site(&sqlite_url(), 1, async |site| {
        let (topology, (open, gate)) = (Topology::new(), std::sync::mpsc::channel::<()>());
        let gate = std::sync::Mutex::new(gate);
        // A global table is shown only when all of it has been read.
        let slow = site.numbers().key_by(move |n| gate.lock().unwrap().recv().map_or(*n, |()| *n));
        let table = topology.global_table("table", slow);
        topology
            .stream(text(site.url("other")))
            .join_global(&table, String::clone, |_, row| row)
            .to(site.url("out"), Json);
        site.fixture.create_stream(&site.name("other"), StreamOptions::new()).await.unwrap();
        site.send("a=1").await;
        let application = site.application(&topology);
        let (reader, running) = (application.state_reader(), tokio::spawn(application.run()));
        eventually(async || running.is_finished() || reader.locate("table", 1).await.is_ok()).await;
        assert!(!running.is_finished(), "{:?}", running.await);
        let error = reader.get_by::<i64>("table", 1).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.cause_as()),
            (ErrorKind::Unavailable, Some(&Location::Restoring))
        );
        drop(open);
        soon(running).await.unwrap().unwrap();

        let refusal = site
            .application(&topology)
            .advertise("http://me:secret@host")
            .run()
            .await
            .unwrap_err()
            .to_string();
        assert!(refusal.contains("advertise=") && !refusal.contains("secret"), "{refusal}");
    });
}

#[test]
fn two_instances_of_the_example_answer_for_every_key() {
    let (server, disk) = (redis_url(), tempfile::tempdir().unwrap());
    let (input, output) = (fresh_url(&server), fresh_url(&server));
    let pages: String =
        (0..12).flat_map(|page| vec![format!("page {page}/é\n"); page + 1]).collect();
    sea(&["produce", &format!("{input}?shards=4")]).output_for(pages).text();
    let input = format!("{input}?group={}&state_dir={}", unique_name("app"), disk.path().display());
    let instances = [(); 2].map(|()| {
        let mut process = example(
            "queries",
            &["--input", &input, "--output", &output, "--listen", "127.0.0.1:0"],
        )
        .start();
        let address = process.line().strip_prefix("listening on http://").unwrap().to_owned();
        (process, address)
    });
    let get = |address: &str, path: &str| {
        let (mut stream, mut reply) =
            (std::net::TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).map(|_| reply).unwrap()
    };
    wait_until(|| {
        let mut redirects = [0, 0];
        let all_answer = (0..12).flat_map(|page| [(0, page), (1, page)]).all(|(instance, page)| {
            let path = format!("/views/page%20{page}%2F%C3%A9");
            let (mut reply, other) =
                (get(&instances[instance].1, &path), &instances[1 - instance].1);
            if reply.contains(&format!("location: http://{other}{path}\r\n")) {
                redirects[instance] += 1;
                reply = get(other, &path);
            }
            reply.ends_with(&format!("\r\n\r\n{}\n", page + 1))
        });
        all_answer && redirects[0] > 0 && redirects[1] > 0
    });
}

#[test]
fn a_closed_window_is_kept_for_its_retention_and_takes_no_more() {
    let topology = Topology::new();
    let views = topology.stream(text("stdio:///in"));
    _ = views.windowed(Windows::tumbling(ms(10)).retain(ms(20))).count("windows");
    _ = views.sessions(ms(3)).retain(ms(20)).count("sessions");
    let mut driver = TestDriver::new(&topology).unwrap();
    let mut counts_after = |time, store| {
        driver.send("in", at("7", "", time)).unwrap();
        let found = driver
            .windows_by::<u64>(store, 7, Timestamp::from_millis(0)..Timestamp::from_millis(99))
            .unwrap();
        Vec::from_iter(found.into_iter().map(|(window, count)| (window.start().as_millis(), count)))
    };
    assert_eq!(counts_after(1, "windows"), [(0, 1)]);
    assert_eq!(counts_after(12, "windows"), [(0, 1), (10, 1)]);
    assert_eq!(counts_after(2, "sessions"), [(1, 1), (12, 1)]);
    assert_eq!(counts_after(29, "windows"), [(0, 1), (10, 1), (20, 1)]);
    assert_eq!(counts_after(30, "windows"), [(10, 1), (20, 1), (30, 1)]);
    assert_eq!(counts_after(30, "sessions"), [(12, 1), (29, 3)]);
}

#[test]
fn silence_closes_a_window_behind_a_repartitioning_just_once() {
    on_site(&redis_url(), 2, async |site| {
        let (topology, stop) = (Topology::new(), CancellationToken::new());
        let windows = topology
            .stream(site.numbers())
            .key_by(|_| "all")
            .windowed(Windows::tumbling(ms(500)).emit_on_close());
        let counts = windows.count("counts");
        counts.to(site.url("out"), Json);
        counts.late().to(site.url("late"), Json);
        for stream in ["out", "late"] {
            site.fixture.create_stream(&site.name(stream), StreamOptions::new()).await.unwrap();
        }
        site.fixture
            .send(&site.name("in"), (0..10).map(|key| at(&key.to_string(), "1", 100)))
            .await;
        let application =
            site.application(&topology).input_options(ConsumerOptions::new()).silence(ms(100));
        let running = tokio::spawn(application.shutdown_on(stop.clone()).run());
        eventually(async || !site.read("out").await.is_empty()).await;
        site.fixture.send(&site.name("in"), [at("0", "1", 101)]).await;
        eventually(async || !site.read("late").await.is_empty()).await;
        stop.cancel();
        assert_eq!(soon(running).await.unwrap().unwrap().late, 1);
        assert_eq!(shown(&site.read("out").await), ["all@0..500 10 100"]);
    });
}
