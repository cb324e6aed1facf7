//! State as an operator sees and saves it.

use super::*;

on_each_server!(state_is_listed_read_and_restored_from_an_export);

fn state_is_listed_read_and_restored_from_an_export(server: &str) {
    on_site(server, 2, async |site| {
        site.state(&["list"]).output_for("").failed_with("has no topology's state here");
        let topology = Topology::new();
        let numbers =
            topology.stream(site.numbers().timestamp(|n| Timestamp::from_millis(1000 * n)));
        let lists = numbers.map(|n| vec![n]).reduce("lists", |a, b| [a, b].concat());
        lists.to(site.url("out"), Json);
        let windows = Windows::tumbling(Duration::from_secs(10)).grace(Duration::from_secs(100));
        _ = numbers.key_by(|_| "all").windowed(windows).count("tens");
        site.send("a=1 a=2 b=15").await;
        site.run(&topology).await;

        let state = |arguments: &[&str]| site.state(arguments).output_for("").text();
        let listed = state(&["list"]);
        assert!(listed.lines().count() == 3 && listed.contains("lists"), "{listed}");
        assert_eq!(state(&["get", "lists", "a"]), "[1,2]\n");
        let tens = state(&["get", "tens", "all"]);
        assert_eq!(
            Vec::from_iter(tens.lines().filter_map(|line| line.rsplit(' ').next())),
            ["2", "1"]
        );
        site.state(&["get", "lsits", "a"]).output_for("").failed_with("lsits");

        let saved = state(&["export"]);
        site.send("a=3").await;
        site.run(&topology).await;
        site.state(&["import"]).output_for(&saved).failed_with("reset it first");
        site.application(&topology).reset(Position::Latest).await.unwrap();
        site.state(&["import"]).output_for(&saved).text();
        site.run(&topology).await;
        assert_eq!(site.all("out").await, "a=[1] a=[1,2] a=[1,2,3] a=[1,2,3] b=[15]");
        assert_eq!(
            state(&["get", "tens", "all"]).lines().next().unwrap().rsplit(' ').next(),
            Some("3")
        );
    });
}

#[test]
fn an_export_that_is_not_whole_never_runs_and_one_that_an_editor_has_saved_does() {
    on_site(&sqlite_url(), 2, async |site| {
        site.send("a=1 b=2").await;
        site.run(&site.summing()).await;
        let saved = site.state(&["export"]).output_for("").text();
        site.application(&site.summing()).reset(Position::Latest).await.unwrap();

        let import = |text: &str| site.state(&["import"]).output_for(text);
        import("").failed_with("cut short");
        import("a,b\n").failed_with("line 1");
        let lines = Vec::from_iter(saved.lines());
        import(&lines[..lines.len() - 1].join("\n")).failed_with("cut short");
        assert_says(&site.refusal(&site.summing()).await, "interrupted");
        let row = lines.iter().find(|line| line.starts_with("{\"row\"")).unwrap();
        import(&saved.replace(row, "")).failed_with("has been changed");
        sea(&["state", "import", site.server, "--group", "other"])
            .output_for(&saved)
            .failed_with("name has to stay");

        import(&format!("\u{feff}{}\r\n", saved.replace('\n', "\r\n"))).text();
        site.send("a=1").await;
        site.run(&site.summing()).await;
        assert_eq!(site.all("out").await, "a=1 a=2 b=2");
    });
}

#[test]
fn records_on_their_way_through_a_repartitioning_are_exported_too() {
    let elsewhere = sqlite_url();
    on_site(&redis_url(), 2, async |site| {
        let version = |output: &str, is_mended: bool| {
            let topology = Topology::new();
            let all = topology.stream(site.numbers()).key_by(|_| "all");
            all.aggregate(
                "sums",
                0,
                move |sum, n| if is_mended { sum + n } else { panic!("not yet") },
            )
            .to(output, Json);
            topology
        };
        site.send("a=1 b=20").await;
        site.application(&version(&site.url("out"), false))
            .on_failure(site.dead_letters())
            .run()
            .await
            .unwrap();
        sea(&["redrive", &site.url("dead"), site.server]).output_for("").text();
        let saved = site.state(&["export"]).output_for("").text();
        assert_says(&saved, "{\"message\"");
        sea(&["state", "import", &elsewhere, "--group", &site.group]).output_for(saved).text();
        site.run(&version(&format!("{elsewhere}/out"), true)).await;
        let sum = sea(&["state", "get", &elsewhere, "--group", &site.group, "sums", "all"])
            .output_for("");
        assert_eq!(sum.text(), "21\n");

        // The letters follow the state to its new server.
        assert_eq!(
            sea(&["redrive", &site.url("dead"), &elsewhere]).output_for("").text(),
            "2 sent back\n"
        );
        site.run(&version(&format!("{elsewhere}/out"), true)).await;
        let sums = sea(&["consume", &format!("{elsewhere}/out?until=end")]).output_for("").text();
        assert_eq!(sums.lines().last(), Some("42"));
    });
}
