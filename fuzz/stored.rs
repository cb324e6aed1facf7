#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    sea_streamer_redis::fuzzing::stored(bytes);
    sea_streamer_sqlite::fuzzing::stored(bytes);
    sea_streamer_processor::fuzzing::stored(bytes);
});
