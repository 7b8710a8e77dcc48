#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    agentguard_dns::fuzz::dns_reply(input);
});
