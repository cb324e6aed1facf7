#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    sea_streamer_stdio::fuzzing::lines(bytes);
});
