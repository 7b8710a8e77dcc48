//! The parts of WebSocket framing (RFC 6455) that inspection needs. Frames are forwarded
//! unmodified.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

pub const CONTINUATION: u8 = 0;
pub const TEXT: u8 = 1;
pub const BINARY: u8 = 2;
pub const CLOSE: u8 = 8;
pub const PING: u8 = 9;
pub const PONG: u8 = 10;
const FINAL: u8 = 0x80;
const RESERVED: u8 = 0x70;
const MASKED: u8 = 0x80;
const MAX_SHORT_LENGTH: u64 = 125;

/// A complete frame header.
pub struct Header {
    bytes: [u8; 14],
}

impl Header {
    /// Reads a frame header. Returns `None` at a clean end of the stream.
    pub async fn read(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Self>> {
        let mut header = Self { bytes: [0; 14] };
        if reader.read(&mut header.bytes[..1]).await? == 0 {
            return Ok(None);
        }
        header.bytes[1] = reader.read_u8().await?;
        let size = header.size();
        reader.read_exact(&mut header.bytes[2..size]).await?;
        Ok(Some(header))
    }

    /// Parses the header at the start of `frames`, and returns it with the bytes that follow.
    fn split(frames: &[u8]) -> Option<(Self, &[u8])> {
        let mut header = Self { bytes: [0; 14] };
        header.bytes[1] = *frames.get(1)?;
        let (encoded, rest) = frames.split_at_checked(header.size())?;
        header.bytes[..encoded.len()].copy_from_slice(encoded);
        Some((header, rest))
    }

    fn extended_length_size(&self) -> usize {
        match self.bytes[1] & !MASKED {
            126 => 2,
            127 => 8,
            _ => 0,
        }
    }

    fn is_masked(&self) -> bool {
        self.bytes[1] & MASKED != 0
    }

    fn size(&self) -> usize {
        2 + self.extended_length_size() + if self.is_masked() { 4 } else { 0 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.size()]
    }

    pub fn opcode(&self) -> u8 {
        self.bytes[0] & 0x0f
    }

    pub fn is_final(&self) -> bool {
        self.bytes[0] & FINAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.opcode() >= CLOSE
    }

    pub fn payload_length(&self) -> u64 {
        match self.extended_length_size() {
            0 => (self.bytes[1] & !MASKED).into(),
            size => self.bytes[2..2 + size]
                .iter()
                .fold(0, |length, byte| length << 8 | u64::from(*byte)),
        }
    }

    /// Returns whether a client may send this frame when no extension, such as compression, is in
    /// use.
    pub fn is_valid_from_client(&self, is_inside_message: bool) -> bool {
        let is_in_sequence = match self.opcode() {
            CONTINUATION => is_inside_message,
            TEXT | BINARY => !is_inside_message,
            CLOSE | PING | PONG => self.is_final() && self.payload_length() <= MAX_SHORT_LENGTH,
            _ => false,
        };
        is_in_sequence && self.is_masked() && self.bytes[0] & RESERVED == 0
    }
}

/// Joins and unmasks the payloads of a client's complete frames.
pub fn unmask(mut frames: &[u8]) -> Option<Vec<u8>> {
    let mut message = Vec::with_capacity(frames.len());
    while !frames.is_empty() {
        let (header, rest) = Header::split(frames)?;
        let (payload, rest) = rest.split_at_checked(header.payload_length().try_into().ok()?)?;
        let mask: &[u8; 4] = header.as_bytes().last_chunk()?;
        message.extend(
            payload
                .iter()
                .enumerate()
                .map(|(index, byte)| byte ^ mask[index % 4]),
        );
        frames = rest;
    }
    Some(message)
}

/// Encodes a final, unmasked frame, as a server sends it.
pub fn encode(opcode: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![FINAL | opcode];
    match payload.len() as u64 {
        length @ ..=MAX_SHORT_LENGTH => frame.push(length as u8),
        length @ ..=0xffff => frame.extend([126].into_iter().chain((length as u16).to_be_bytes())),
        length => frame.extend([127].into_iter().chain(length.to_be_bytes())),
    }
    frame.extend(payload);
    frame
}
