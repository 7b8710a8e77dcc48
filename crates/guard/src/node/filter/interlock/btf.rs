//! Finds a flag of `struct sk_buff` in the running kernel's type information.

use std::fs;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, anyhow, bail};
use btfparse::{Offset, Readable, TypeInformation};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

struct Bytes(Vec<u8>);

impl Readable for Bytes {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let mut cursor = Cursor::new(&self.0);
        cursor.set_position(offset);
        Ok(cursor.read_exact(buffer)?)
    }
}

/// Returns the offset of a one-bit field, in bits from the start of `struct sk_buff`.
pub fn sk_buff_flag(field: &str) -> Result<u32> {
    let bytes = fs::read(KERNEL_TYPES).with_context(|| format!("cannot read {KERNEL_TYPES}"))?;
    let types = TypeInformation::new(&Bytes(bytes))
        .map_err(|error| anyhow!("cannot parse {KERNEL_TYPES}: {}", error.message()))?;
    match types.id_of("sk_buff").map(|id| types.offset_of(id, field)) {
        Some(Ok((_, Offset::BitOffsetAndSize(offset, 1)))) => Ok(offset),
        _ => bail!("the kernel's struct sk_buff has no flag named {field}"),
    }
}
