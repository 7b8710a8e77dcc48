//! Runs a fuzz target in `cargo test`, on its seeds and on a fixed series of mutations of them.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

/// Bytes that are significant in at least one of the formats.
const SPECIAL: &[u8] = b"\0\x01\x7e\x7f\x80\xc0\xff\"\\/%.:@*,{}[]0 \n";

/// Applies the edits. Each one replaces, inserts or removes a byte, or copies a run of bytes to
/// another offset.
fn mutate(mut bytes: Vec<u8>, edits: Vec<(u8, Index, Index, u8)>) -> Vec<u8> {
    for (kind, at, from, byte) in edits {
        let at = at.index(bytes.len());
        match kind {
            0 => bytes.insert(at, byte),
            1 if bytes.len() > 1 => _ = bytes.remove(at),
            2 => {
                let run: Vec<_> = bytes
                    .iter()
                    .skip(from.index(bytes.len()))
                    .take(byte.into())
                    .copied()
                    .collect();
                bytes.splice(at..at, run);
            }
            _ => bytes[at] = byte,
        }
    }
    bytes
}

/// Runs the fuzz target `name`. `target` returns whether the parser accepted the input. Every seed
/// must be accepted, or it would test nothing.
pub fn run(name: &str, target: fn(&[u8]) -> bool) {
    let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz/seeds");
    let mut paths: Vec<_> = fs::read_dir(seeds.join(name))
        .unwrap()
        .map(|file| file.unwrap().path())
        .collect();
    paths.sort();
    let seeds: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    for (path, seed) in paths.iter().zip(&seeds) {
        assert!(target(seed), "the parser rejects {}", path.display());
    }
    let edit = (
        0..5_u8,
        any::<Index>(),
        any::<Index>(),
        prop_oneof![any::<u8>(), select(SPECIAL)],
    );
    let inputs = (select(seeds), prop::collection::vec(edit, 1..4))
        .prop_map(|(seed, edits)| mutate(seed, edits));
    let config = ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let check = |input: Vec<u8>| {
        target(&input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, check).unwrap();
}
