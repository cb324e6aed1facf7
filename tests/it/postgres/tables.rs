//! Table sinks, in PostgreSQL and in SQLite.

use super::*;

/// A table sink's URL, and a way to run SQL in its database.
type Sink = (String, Box<dyn Fn(&str) -> String>);

fn sinks(sql: &str, table: &str) -> [Sink; 2] {
    let (database, path) = (Database::new(sql), sqlite_path());
    let sqlite_url = format!("sqlite+table://{path}/{table}");
    let sqlite = move |sql: &str| {
        let printed =
            std::process::Command::new("sqlite3").args([&path, sql]).output_for("").text();
        printed.trim_end().to_owned()
    };
    sqlite(sql);
    [
        (database.table(table), Box::new(move |sql| database.sql(sql))),
        (sqlite_url, Box::new(sqlite)),
    ]
}

/// A stream with these keys and payloads, of which an empty one is a tombstone.
fn source(records: &[(&str, &str)]) -> String {
    let server = sqlite_url();
    with(&server, async |fixture| {
        let record = |&(key, payload): &(&str, &str)| match payload {
            "" => sea_streamer::Record::tombstone().with_key(key),
            _ => sea_streamer::Record::new(payload).with_key(key),
        };
        fixture.send("in", records.iter().map(record)).await;
    });
    format!("{server}/in?group=g")
}

const GUARANTEES: [&[&str]; 2] = [&[], &["--exactly-once"]];

#[test]
fn rows_are_upserted_and_deleted_in_order() {
    for guarantee in GUARANTEES {
        for (url, sql) in sinks("CREATE TABLE t (id int PRIMARY KEY, a text, b int DEFAULT 7)", "t")
        {
            let records = [
                ("", r#"{"id":1,"a":"first","b":1}"#),
                ("", r#"{"id":1,"a":"second","b":2}"#),
                ("1", r#"{"a":"b stays"}"#),
                ("2", r#"{"a":"deleted","b":3}"#),
                (r#"{"id":2}"#, ""),
                ("2", r#"{"a":"again"}"#),
                ("3", r#"{"a":null}"#),
                ("4", "{}"),
                ("4", ""),
                ("5", ""),
            ];
            relay(&source(&records), &url, guarantee).text();
            assert_eq!(sql("SELECT * FROM t ORDER BY id"), "1|b stays|2\n2|again|7\n3||7", "{url}");
        }
    }
}

#[test]
fn keys_that_only_the_server_finds_equal_are_one_row() {
    for guarantee in GUARANTEES {
        let database = Database::new("CREATE TABLE t (id numeric PRIMARY KEY, n int)");
        let records = [("1", r#"{"n":1}"#), ("1.0", r#"{"n":2}"#), ("1.00", r#"{"n":3}"#)];
        relay(&source(&records), &database.table("t"), guarantee).text();
        assert_eq!(database.sql("SELECT n FROM t"), "3");
    }
}

#[test]
fn a_row_that_is_refused_follows_the_failure_policy_alone() {
    let good = r#"{"n":1}"#;
    let bad = [r#"{"n":-1}"#, r#"{"n":null}"#, r#"{"m":1}"#, "text"];
    let keys = Vec::from_iter((0..9).map(|id| id.to_string()));
    let payloads = bad.iter().flat_map(|bad| [good, bad]).chain([good]);
    let records = Vec::from_iter(keys.iter().map(String::as_str).zip(payloads));
    for guarantee in GUARANTEES {
        for (url, sql) in
            sinks("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL CHECK (n > 0))", "t")
        {
            let (from, dead) = (source(&records), format!("{}dead", url.replace("+table", "")));
            relay(&from, &url, guarantee).failed_with("constraint");
            relay(&from, &url, &[guarantee, &["--dead-letter", &dead]].concat()).text();
            assert_eq!(sql("SELECT id FROM t ORDER BY id"), "0\n2\n4\n6\n8", "{url}");
            let letters = sea(&["consume", &dead, "--end"]).output_for("").text();
            assert_eq!(Vec::from_iter(letters.lines()), bad, "{url}");
        }
    }
}

#[test]
fn names_and_values_never_become_sql() {
    let (table, column) = (r#""t""; DROP TABLE u; --""#, r#""a"") $1 ? '""#);
    let create = format!(
        "CREATE TABLE u (n int); CREATE TABLE {table} (id text PRIMARY KEY, {column} text)"
    );
    let value = "'); DROP TABLE u; -- \\ {\"}";
    for (url, sql) in sinks(&create, "t%22%3B%20DROP%20TABLE%20u%3B%20--") {
        let row = json!({ "a\") $1 ? '": value }).to_string();
        relay(&source(&[(value, &row)]), &url, &["--exactly-once"]).text();
        assert_eq!(sql(&format!("SELECT * FROM {table}")), format!("{value}|{value}"));
        assert_eq!(sql("SELECT count(*) FROM u"), "0");
    }
}

#[test]
fn a_table_that_is_missing_or_has_no_key_is_refused_at_the_start() {
    for (table, words) in [("missing", "create it first"), ("t", "no primary key")] {
        for (url, _sql) in sinks("CREATE TABLE t (n int)", table) {
            sea(&["produce", &url]).output_for("{}\n").failed_with(words);
            relay(&source(&[("1", "{}")]), &url, &["--exactly-once"]).failed_with(words);
            consume(&url).failed_with("only written");
        }
    }
}

#[test]
fn every_kind_of_value_arrives_exact_by_snapshot_and_by_change() {
    let database = Database::new(
        r#"CREATE TYPE mood AS ENUM ('ok', 'so so'); CREATE TYPE pair AS (a int, b text); CREATE DOMAIN positive AS int CHECK (VALUE > 0);
        CREATE TABLE source (
            id bigint, part text, exact numeric, double float8, single float4, flag bool, words varchar(40), fixed char(4), bytes bytea,
            instant timestamptz, local timestamp, day date, clock timetz, span interval, loose json, binary_json jsonb, uuid uuid,
            numbers int8[], grid text[][], documents jsonb[], mood mood, moods mood[], pair pair, positive positive, range int4range, bits varbit,
            address inet, PRIMARY KEY (part, id));
        ALTER TABLE source REPLICA IDENTITY FULL; CREATE TABLE copy (LIKE source INCLUDING ALL)"#,
    );
    let insert = |part: &str| {
        database.sql(&format!(
            r#"INSERT INTO source VALUES
            (9223372036854775807, '{part}', 123456789012345678901234567890.123456789012345678900, 0.1::float8 + 0.2, 1.17549435e-38, true,
             E'"a\\b",\n(é\t😀)', 'x', '\x00ff', '2026-03-29 01:30:00.123456+05:30', '0044-03-15 12:00 BC', '2026-12-31', '23:59:59.999999-08',
             '1 year -2 mons 3 days -04:05:06.789', '{{"b": 1.10,  "a": 1e300}}', '{{"n": 0.10, "s": "\u00e9"}}', gen_random_uuid(),
             '{{-9223372036854775808,NULL}}', '{{{{"a,b","NULL"}},{{NULL,"\"}}"}}}}', ARRAY['{{"a": [1]}}', '"s"', NULL]::jsonb[], 'so so',
             '{{ok,"so so"}}', ROW(1, 'a "b"'), 5, '[1,5)', B'101', '10.0.0.0/8'),
            (1, '{part}', 'NaN', '-Infinity', '-0', false, '', '', '', 'infinity', '-infinity', 'infinity', '00:00Z', '0', 'null', 'null', NULL,
             '{{}}', '{{""}}', '{{}}', NULL, '{{}}', ROW(NULL, NULL), NULL, 'empty', B'', '::1');
            INSERT INTO source (id, part, loose, binary_json, numbers, documents) VALUES
            (2, '{part}', '"text"', '"null"', '[0:1]={{1,2}}', ARRAY['null', '[1]']::jsonb[]), (3, '{part}', NULL, NULL, NULL, NULL)"#
        ))
    };
    // Neither side's settings may matter.
    let name = database.sql("SELECT current_database()");
    for setting in [
        "TimeZone = 'Asia/Kolkata'",
        "DateStyle = 'SQL, DMY'",
        "bytea_output = escape",
        "IntervalStyle = sql_standard",
    ] {
        database.sql(&format!("ALTER DATABASE {name} SET {setting}"));
    }
    for part in ["snapshot", "change"] {
        insert(part);
        relay(&database.capture("source?group=g"), &database.table("copy"), &["--exactly-once"])
            .text();
        assert_eq!(database.rows("copy"), database.rows("source"));
    }
    let rows = changes(&database.capture("source?group=other"));
    let row: Value = serde_json::from_str(&rows[0][rows[0].find("} ").unwrap() + 2..]).unwrap();
    assert_eq!(row["instant"], "2026-03-28T20:00:00.123456+00:00");
    assert_eq!((&row["bytes"], &row["numbers"]), (&json!("\\x00ff"), &json!([i64::MIN, null])));
}

#[test]
fn sqlite_keeps_a_number_whole_or_refuses_it() {
    let [_, (url, sql)] = sinks("CREATE TABLE t (id int PRIMARY KEY, exact text, n numeric)", "t");
    sql("ALTER TABLE t ADD bytes blob");
    let produce = |row: &str| sea(&["produce", &url]).output_for(format!("{row}\n"));
    produce(
        r#"{"id":9223372036854775807,"exact":0.123456789012345678900,"n":0.1,"bytes":"\\x00ff"}"#,
    )
    .text();
    produce(r#"{"id":1,"n":"12345678901234567.89"}"#).failed_with("would round");
    produce(r#"{"id":1,"n":0.123456789012345678900}"#).failed_with("would round");
    assert_eq!(
        sql("SELECT id, exact, n, hex(bytes) FROM t"),
        "9223372036854775807|0.123456789012345678900|0.1|00FF"
    );
}

#[test]
fn a_column_that_is_added_while_a_relay_runs_is_written() {
    let database = Database::new("CREATE TABLE t (id int PRIMARY KEY)");
    let mut running = sea(&["produce", &database.table("t")]).start();
    running.write("{\"id\":1}\n");
    wait_until(|| database.count("t") == 1);
    database.sql("ALTER TABLE t ADD n int");
    running.write("{\"id\":2,\"n\":2}\n");
    wait_until(|| database.rows("t") == "(1,)\n(2,2)");
}
