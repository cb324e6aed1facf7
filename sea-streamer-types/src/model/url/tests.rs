use proptest::prelude::*;

use super::*;

fn url(text: &str) -> StreamUrl {
    text.parse().unwrap()
}

#[test]
fn reads_every_part() {
    let url =
        url(" ReDiS://me:p%40ss@a:1,[::1]:2,b/3/x:y,z%2Cw?from=2022-01-01T00:00:00+01:00\r\n");
    assert_eq!(url.scheme(), "redis");
    assert_eq!((url.user(), url.password()), (Some("me"), Some("p@ss")));
    let hosts: Vec<_> = url.hosts().iter().map(|h| (h.name(), h.port())).collect();
    assert_eq!(hosts, [("a", Some(1)), ("::1", Some(2)), ("b", None)]);
    assert_eq!(url.server(1), "redis://a:1,[::1]:2,b/3");
    assert_eq!(url.names_after(1), ["x:y", "z,w"]);
    assert_eq!(url.option::<String>("from").unwrap().unwrap(), "2022-01-01T00:00:00+01:00");
}

#[test]
fn a_trailing_slash_names_no_stream() {
    for text in ["kafka://host", "kafka://host/", "stdio://", "stdio:///"] {
        assert!(url(text).names_after(0).is_empty(), "{text}");
    }
}

#[test]
fn malformed_urls_name_the_cause() {
    for (text, cause) in [
        ("localhost:6379/orders", "scheme"),
        ("redis://host:99999/s", "port"),
        ("redis://::1/s", "brackets"),
        ("redis://a,,b/s", "host"),
        ("redis://host/s?group", "no value"),
        ("redis://host/s?group=a&group=b", "two values"),
        ("redis://host/s?group=a?from=latest", "joined with &"),
        ("redis://host/%ff", "UTF-8"),
    ] {
        let error = text.parse::<StreamUrl>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn an_unknown_option_suggests_the_nearest() {
    let error = url("redis://h/s?gruop=g").check_options(&[], |_| false).unwrap_err();
    assert!(error.to_string().contains("did you mean \"group\""), "{error}");
    let error = url("redis://h/s?zzz=1").check_options(&["field"], |_| false).unwrap_err();
    assert!(error.to_string().contains("field"), "{error}");
}

fn everything_printed(text: &str) -> String {
    match text.parse::<StreamUrl>() {
        Ok(url) => {
            format!("{url} {url:?} {} {:?}", url.server(9), url.check_options(&[], |_| false))
        }
        Err(error) => format!("{error} {error:?}"),
    }
}

#[test]
fn secret_options_and_lone_words_are_hidden() {
    for text in [
        "kafka://h/s?sasl.password=hunter2",
        "kafka://h/s?ssl.key.pem=hunter2",
        "kafka://h/s?pasword=hunter2",
        "redis://hunter2@h/s",
    ] {
        assert!(!everything_printed(text).contains("hunter2"), "{text}");
    }
}

proptest! {
    #[test]
    fn a_password_never_shows_however_it_is_escaped(middle in "[@/?#:,%&\\[\\]0-9]{0,3}") {
        let printed = everything_printed(&format!("redis://user:777{middle}888@host/s"));
        prop_assert!(!printed.contains("777") && !printed.contains("888"), "{printed}");
    }

    #[test]
    fn an_escaped_password_is_read_back(password in ".{1,20}") {
        let escaped = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
        let url = url(&format!("redis://:{escaped}@host/s"));
        prop_assert_eq!(url.password(), Some(password.as_str()));
    }

    #[test]
    fn what_parses_prints_as_a_url_with_the_same_streams(rest in "[a-c0-9:/,?=&%\\[\\]é]{0,24}") {
        if let Ok(first) = format!("x://h/{rest}").parse::<StreamUrl>() {
            prop_assert_eq!(url(&first.to_string()).names_after(0), first.names_after(0));
        }
    }
}

#[test]
fn a_list_may_repeat_its_scheme() {
    let url: StreamUrl =
        "kafka+ssl://a:1,kafka+ssl://b:2, KAFKA+SSL://c:3/x,y?group=g".parse().unwrap();
    assert_eq!(url.to_string(), "kafka+ssl://a:1,b:2,c:3/x,y?group=g");
    for mixed in ["kafka+ssl://a:1,kafka://b:2", "kafka://u:p@a:1,kafka://u:p@b:2"] {
        assert!(mixed.parse::<StreamUrl>().unwrap_err().to_string().contains("one scheme"));
    }
}
