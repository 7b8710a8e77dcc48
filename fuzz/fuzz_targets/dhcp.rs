#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    agentguard_guard::fuzz::dhcp(input);
});
