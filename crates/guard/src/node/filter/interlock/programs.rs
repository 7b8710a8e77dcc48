//! The BPF programs of the interlock.
//!
//! The programs are short enough to be written as instructions, so the build needs no BPF compiler.
//! The offsets are those of `struct __sk_buff` in `linux/bpf.h`.

use anyhow::Result;
use aya::programs::TcAttachType;
use object::write::{Object, Symbol, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, SectionKind, SymbolFlags, SymbolKind, SymbolScope,
};

use agentguard_plan::render::nft::FILTERED_MARK;

use super::btf;
use super::instructions::Instruction::{self, *};
use super::instructions::Register::*;

const SKB_MARK: i16 = 8;
const SKB_DATA: i16 = 76;
const SKB_DATA_END: i16 = 80;
/// The offset of the source address in an Ethernet header.
const SOURCE_MAC: i16 = 6;
const MULTICAST_BIT: i32 = 1;
const PACKET_OTHERHOST: i32 = 3;
const HELPER_SKB_CHANGE_TYPE: i32 = 32;
const HELPER_PROBE_READ_KERNEL: i32 = 113;
const STACK_SLOT: i16 = -8;
/// Continues with the next program and then with tc, where Proxmox applies `rate=`.
const TCX_NEXT: i32 = -1;
const TCX_DROP: i32 = 2;

pub struct Program {
    /// The name in the kernel, which also names the pin. A program that is changed needs a new
    /// name, because an upgraded package reuses whatever is loaded under the old one.
    pub name: &'static str,
    pub hook: TcAttachType,
    code: fn() -> Result<Vec<Instruction>>,
}

pub static ON_NODE_END: [Program; 2] = [
    Program {
        name: "agentguard_in",
        hook: TcAttachType::Ingress,
        code: invalidate,
    },
    Program {
        name: "agentguard_out",
        hook: TcAttachType::Egress,
        code: require_mark,
    },
];

pub static ON_CONTAINER_END: Program = Program {
    name: "agentguard_peer",
    hook: TcAttachType::Egress,
    code: drop_reinjected,
};

/// Invalidates each frame from the container, before the netdev ingress chain sees it.
///
/// A bridge drops a frame with a multicast source address. If the veth is on no bridge, the node's
/// IP stack drops the frame because of its packet type.
fn invalidate() -> Result<Vec<Instruction>> {
    Ok(vec![
        Move(R6, R1),
        MoveImmediate(R2, PACKET_OTHERHOST),
        Call(HELPER_SKB_CHANGE_TYPE),
        MoveImmediate(R0, TCX_DROP),
        // The verifier requires a bounds check before the frame is accessed.
        LoadWord(R2, R6, SKB_DATA),
        LoadWord(R3, R6, SKB_DATA_END),
        Move(R4, R2),
        AddImmediate(R4, i32::from(SOURCE_MAC) + 1),
        SkipIfGreater(R4, R3, 4),
        LoadByte(R4, R2, SOURCE_MAC),
        OrImmediate(R4, MULTICAST_BIT),
        StoreByte(R2, SOURCE_MAC, R4),
        MoveImmediate(R0, TCX_NEXT),
        Exit,
    ])
}

/// Drops each frame to the container that the netdev egress chain has not marked.
fn require_mark() -> Result<Vec<Instruction>> {
    Ok(vec![
        MoveImmediate(R0, TCX_NEXT),
        LoadWord(R2, R1, SKB_MARK),
        SkipIfEqual(R2, FILTERED_MARK, 1),
        MoveImmediate(R0, TCX_DROP),
        Exit,
    ])
}

/// Drops each frame that the guest has sent through an `ifb` device.
///
/// That driver sets the flag `tc_skip_classify`, which survives the veth and makes the node skip
/// both its tcx and its netdev ingress hook. No helper reads the flag, so the program reads it from
/// the kernel's `struct sk_buff`.
fn drop_reinjected() -> Result<Vec<Instruction>> {
    let flag = i32::try_from(btf::sk_buff_flag("tc_skip_classify")?)?;
    Ok(vec![
        Move(R3, R1),
        AddImmediate(R3, flag / 8),
        Move(R1, R10),
        AddImmediate(R1, STACK_SLOT.into()),
        MoveImmediate(R2, 1),
        Call(HELPER_PROBE_READ_KERNEL),
        MoveImmediate(R0, TCX_NEXT),
        LoadByte(R2, R10, STACK_SLOT),
        AndImmediate(R2, 1 << (flag % 8)),
        SkipIfEqual(R2, 0, 1),
        MoveImmediate(R0, TCX_DROP),
        Exit,
    ])
}

impl Program {
    /// Returns an ELF object that holds this program, which is the form that aya loads.
    pub fn to_elf(&self) -> Result<Vec<u8>> {
        let code: Vec<u8> = (self.code)()?
            .into_iter()
            .flat_map(Instruction::encode)
            .collect();
        let mut object = Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little);
        let section = object.add_section(Vec::new(), b"classifier".into(), SectionKind::Text);
        object.add_symbol(Symbol {
            name: self.name.into(),
            value: 0,
            size: code.len() as u64,
            kind: SymbolKind::Text,
            scope: SymbolScope::Dynamic,
            weak: false,
            section: SymbolSection::Section(section),
            flags: SymbolFlags::None,
        });
        object.set_section_data(section, code, 8);
        // The kernel offers `bpf_probe_read_kernel` only to programs with a GPL-compatible licence.
        let license = object.add_section(Vec::new(), b"license".into(), SectionKind::Data);
        object.set_section_data(license, &b"Dual MIT/GPL\0"[..], 1);
        Ok(object.write()?)
    }
}
