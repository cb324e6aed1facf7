//! The imports that other clients take for granted, and so do not register. The compiler has `google/protobuf/`.

/// Each file's path without its ending, a file under `google/protobuf/` that it imports, and its messages.
const MESSAGES: &[(&str, &str, &str)] = &[
    (
        "confluent/meta",
        "descriptor",
        "message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4; }
         message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
         extend google.protobuf.FileOptions { Meta file_meta = 1088; }
         extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
         extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
         extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
         extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }",
    ),
    ("confluent/type/decimal", "", "message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }"),
    ("confluent/type/variant", "", "message Variant { bytes metadata = 1; bytes value = 2; }"),
    ("confluent/types/decimal", "", r#"import public "confluent/type/decimal.proto";"#),
    (
        "google/type/color",
        "wrappers",
        "message Color { float red = 1; float green = 2; float blue = 3; google.protobuf.FloatValue alpha = 4; }",
    ),
    ("google/type/date", "", "message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    (
        "google/type/datetime",
        "duration",
        "message DateTime {
           int32 year = 1; int32 month = 2; int32 day = 3; int32 hours = 4; int32 minutes = 5; int32 seconds = 6; int32 nanos = 7;
           oneof time_offset { google.protobuf.Duration utc_offset = 8; TimeZone time_zone = 9; }
         }
         message TimeZone { string id = 1; string version = 2; }",
    ),
    ("google/type/decimal", "", "message Decimal { string value = 1; }"),
    ("google/type/expr", "", "message Expr { string expression = 1; string title = 2; string description = 3; string location = 4; }"),
    ("google/type/fraction", "", "message Fraction { int64 numerator = 1; int64 denominator = 2; }"),
    (
        "google/type/interval",
        "timestamp",
        "message Interval { google.protobuf.Timestamp start_time = 1; google.protobuf.Timestamp end_time = 2; }",
    ),
    ("google/type/latlng", "", "message LatLng { double latitude = 1; double longitude = 2; }"),
    ("google/type/localized_text", "", "message LocalizedText { string text = 1; string language_code = 2; }"),
    ("google/type/money", "", "message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }"),
    (
        "google/type/phone_number",
        "",
        "message PhoneNumber {
           message ShortCode { string region_code = 1; string number = 2; }
           oneof kind { string e164_number = 1; ShortCode short_code = 2; }
           string extension = 3;
         }",
    ),
    (
        "google/type/postal_address",
        "",
        "message PostalAddress {
           int32 revision = 1; string region_code = 2; string language_code = 3; string postal_code = 4; string sorting_code = 5;
           string administrative_area = 6; string locality = 7; string sublocality = 8; repeated string address_lines = 9;
           repeated string recipients = 10; string organization = 11;
         }",
    ),
    ("google/type/quaternion", "", "message Quaternion { double x = 1; double y = 2; double z = 3; double w = 4; }"),
    ("google/type/timeofday", "", "message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }"),
];

/// Each file's path, its enum's name, and the values from 0.
const ENUMS: &[(&str, &str, &str)] = &[
    (
        "google/type/calendar_period",
        "CalendarPeriod",
        "CALENDAR_PERIOD_UNSPECIFIED DAY WEEK FORTNIGHT MONTH QUARTER HALF YEAR",
    ),
    (
        "google/type/dayofweek",
        "DayOfWeek",
        "DAY_OF_WEEK_UNSPECIFIED MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY SUNDAY",
    ),
    (
        "google/type/month",
        "Month",
        "MONTH_UNSPECIFIED JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER",
    ),
];

pub(super) fn text_of(file: &str) -> Option<String> {
    let path = file.strip_suffix(".proto")?;
    let body = match MESSAGES.iter().find(|(known, ..)| *known == path) {
        Some((_, "", messages)) => (*messages).to_owned(),
        Some((_, import, messages)) => {
            format!("import \"google/protobuf/{import}.proto\"; {messages}")
        }
        None => {
            let (_, name, values) = ENUMS.iter().find(|(known, ..)| *known == path)?;
            let values =
                (0..).zip(values.split(' ')).map(|(number, value)| format!("{value} = {number};"));
            format!("enum {name} {{ {} }}", String::from_iter(values))
        }
    };
    Some(format!(
        "syntax = \"proto3\"; package {}; {body}",
        path.rsplit_once('/')?.0.replace('/', ".")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protobuf::Protobuf;

    #[test]
    fn each_can_be_imported() {
        let imports =
            MESSAGES.iter().chain(ENUMS).map(|(path, ..)| format!("import \"{path}.proto\";"));
        let text = format!(
            r#"syntax = "proto3"; {} message M {{ google.type.Month month = 1 [(confluent.field_meta).tags = "PII"]; }}"#,
            String::from_iter(imports)
        );
        let message = Protobuf::new(&text, &Vec::new()).unwrap().message(None).unwrap();
        assert_eq!(
            crate::protobuf::to_json(message, &[8, 12]).unwrap(),
            br#"{"month":"DECEMBER"}"#
        );
    }
}
