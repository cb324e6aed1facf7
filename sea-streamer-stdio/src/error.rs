use sea_streamer_types::{Error, ErrorKind};

pub(crate) fn io_error(doing: &str, cause: std::io::Error) -> Error {
    let kind = match cause.kind() {
        std::io::ErrorKind::BrokenPipe => ErrorKind::BrokenPipe,
        _ => ErrorKind::Backend,
    };
    Error::new(kind, format!("cannot {doing}")).with_source(cause.to_string())
}
