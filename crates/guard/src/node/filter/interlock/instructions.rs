//! The BPF instructions that the interlock uses, encoded as in RFC 9669.

#[cfg(target_endian = "big")]
compile_error!("the BPF instructions are encoded for little-endian machines");

#[derive(Clone, Copy)]
pub enum Register {
    R0 = 0,
    R1 = 1,
    R2 = 2,
    R3 = 3,
    R4 = 4,
    R6 = 6,
    /// The frame pointer.
    R10 = 10,
}

/// A BPF instruction. The destination register comes first. A jump's operand is the number of
/// instructions to skip.
#[derive(Clone, Copy)]
pub enum Instruction {
    Move(Register, Register),
    MoveImmediate(Register, i32),
    AddImmediate(Register, i32),
    OrImmediate(Register, i32),
    AndImmediate(Register, i32),
    LoadWord(Register, Register, i16),
    LoadByte(Register, Register, i16),
    StoreByte(Register, i16, Register),
    SkipIfGreater(Register, Register, i16),
    SkipIfEqual(Register, i32, i16),
    Call(i32),
    Exit,
}

impl Instruction {
    pub fn encode(self) -> Vec<u8> {
        use Instruction::*;
        use Register::R0;

        let (opcode, destination, source, offset, immediate): (u8, _, _, i16, i32) = match self {
            Move(to, from) => (0xbf, to, from, 0, 0),
            MoveImmediate(to, value) => (0xb7, to, R0, 0, value),
            AddImmediate(to, value) => (0x07, to, R0, 0, value),
            OrImmediate(to, value) => (0x47, to, R0, 0, value),
            AndImmediate(to, value) => (0x57, to, R0, 0, value),
            LoadWord(to, base, offset) => (0x61, to, base, offset, 0),
            LoadByte(to, base, offset) => (0x71, to, base, offset, 0),
            StoreByte(base, offset, from) => (0x73, base, from, offset, 0),
            SkipIfGreater(left, right, count) => (0x2d, left, right, count, 0),
            SkipIfEqual(left, value, count) => (0x15, left, R0, count, value),
            Call(helper) => (0x85, R0, R0, 0, helper),
            Exit => (0x95, R0, R0, 0, 0),
        };
        let registers = (source as u8) << 4 | destination as u8;
        [
            &[opcode, registers][..],
            &offset.to_le_bytes(),
            &immediate.to_le_bytes(),
        ]
        .concat()
    }
}
