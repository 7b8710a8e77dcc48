//! Random numbers from the kernel.

use anyhow::{Context, Result};
use rustix::rand::{GetRandomFlags, getrandom};

pub fn number() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).context("cannot get a random number")?;
    Ok(u64::from_ne_bytes(bytes))
}
