//! TLS, passwords, rights and settings.

use sea_streamer_testkit::servers::Certificates;

use super::*;

#[test]
fn sslmode_and_passwords_work_as_in_libpq() {
    let (certificates, password) = (Certificates::generate(), secret_file(PASSWORD));
    let read = |name| std::fs::read(certificates.path(name)).unwrap();
    let rules = b"host all postgres 127.0.0.1/32 trust\nhostssl all app 127.0.0.1/32 scram-sha-256 clientcert=verify-ca\n";
    let server = Postgres::start(
        &["ssl=on", "ssl_ca_file=ca.crt", "fsync=off"],
        &[
            ("server.crt", &read("server.crt")),
            ("server.key", &read("server.key")),
            ("ca.crt", &read("ca.crt")),
            ("pg_hba.conf", rules),
        ],
    );
    psql(
        &server.url(),
        &format!(
            "CREATE USER app SUPERUSER PASSWORD '{PASSWORD}'; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"
        ),
    );
    let [ca, certificate, key, wrong_ca] =
        ["ca.crt", "client.crt", "client.key", "elsewhere.crt"].map(|it| certificates.path(it));
    let url =
        format!("{}?sslcert={certificate}&sslkey={key}", server.url().replace("postgres@", "app@"));
    let verified = format!("{url}&sslmode=verify-full&sslrootcert={ca}");

    is_admitted(&format!("{verified}&password_file={}", password.path().display()), &[]);
    is_admitted(
        &format!("{url}&sslmode=require&channel_binding=require"),
        &[("PGPASSWORD", PASSWORD)],
    );
    is_admitted(&url.replace("app@", &format!("app:{PASSWORD}@")), &[]);
    is_refused(&format!("{verified}&password_env=WRONG"), "refused the login");
    is_refused(&format!("{url}&password_env=RIGHT&sslmode=disable"), "refused the login");
    is_refused(
        &format!("{url}&password_env=RIGHT&sslmode=verify-ca&sslrootcert={wrong_ca}"),
        "sslrootcert=",
    );
    is_refused(
        &format!("{}&password_env=RIGHT", verified.replace("127.0.0.1", "localhost")),
        "the host's name",
    );

    for (group, url) in [("verified", &verified), ("preferred", &url)] {
        let capture = url
            .replacen(':', "+cdc:", 1)
            .replace('?', &format!("/t?group={group}&password={PASSWORD}&"));
        assert_eq!(changes(&capture), [r#"snapshot {"id":1} {"id":1}"#]);
    }
}

#[test]
fn each_missing_right_names_its_fix() {
    let user = unique_name("user").replace('-', "_");
    let database = Database::new(&format!(
        "CREATE USER {user}; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"
    ));
    let url = database.capture("t?group=g").replace("postgres@", &format!("{user}@"));
    let name = database.sql("SELECT current_database()");
    for (fix, more) in [
        (format!("CREATE SCHEMA sea_streamer AUTHORIZATION \"{user}\""), String::new()),
        (format!("GRANT SELECT ON public.t TO \"{user}\""), String::new()),
        (format!("ALTER ROLE \"{user}\" REPLICATION"), String::new()),
        (
            format!("GRANT CREATE ON DATABASE \"{name}\" TO \"{user}\""),
            format!("ALTER TABLE t OWNER TO {user}"),
        ),
    ] {
        consume(&url).failed_with(&fix);
        database.sql(&format!("{fix}; {more}"));
    }
    assert_eq!(changes(&url).len(), 1);
}

#[test]
fn a_stock_server_keeps_streams_and_tables_and_names_the_setting_that_a_capture_needs() {
    let server = Postgres::start(&["wal_level=replica"], &[]);
    let database = Database::at(server.url(), "CREATE TABLE t (id int PRIMARY KEY)");
    sea(&["produce", &database.stream("s")]).output_for("{\"id\":1}\n").text();
    relay(&database.stream("s?group=g"), &database.table("t"), &["--exactly-once"]).text();
    assert_eq!(database.rows("t"), "(1)");
    consume(&database.capture("t?group=g")).failed_with("wal_level = logical");
}
