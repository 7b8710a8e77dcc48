//! Records a command's output in numbered segments. The first segment and the last two are kept.
//!
//! A segment is a series of frames: one byte for the stream, four for the length in big-endian
//! order, and the data.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const SEGMENT_SIZE: u64 = 4 << 20;
const HEADER_SIZE: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputStream {
    Stdout = 1,
    Stderr = 2,
}

fn segment_path(directory: &Path, index: u64) -> PathBuf {
    directory.join(format!("output.{index}"))
}

/// Writes a command's output to segment files.
pub struct Recorder {
    /// Whether the command continues when the reader of its output goes away, instead of receiving
    /// SIGPIPE.
    pub outlives_reader: bool,
    directory: PathBuf,
    index: u64,
    size: u64,
    file: Option<File>,
    /// The first failure. Nothing is recorded after it, because the last frame may be incomplete.
    pub failure: Option<io::Error>,
}

impl Recorder {
    pub fn new(directory: PathBuf) -> Self {
        Self {
            outlives_reader: false,
            directory,
            index: 0,
            size: 0,
            file: None,
            failure: None,
        }
    }

    fn append(&mut self, stream: OutputStream, data: &[u8]) -> io::Result<()> {
        if self.size >= SEGMENT_SIZE {
            (self.index, self.size, self.file) = (self.index + 1, 0, None);
            if self.index > 2 {
                fs::remove_file(segment_path(&self.directory, self.index - 2))?;
            }
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                let path = segment_path(&self.directory, self.index);
                self.file.insert(
                    File::options()
                        .append(true)
                        .create(true)
                        .mode(0o600)
                        .open(path)?,
                )
            }
        };
        let length = u32::try_from(data.len()).map_err(io::Error::other)?;
        self.size += (HEADER_SIZE + data.len()) as u64;
        file.write_all(&[&[stream as u8][..], &length.to_be_bytes(), data].concat())
    }

    pub fn record(&mut self, stream: OutputStream, data: &[u8]) {
        if self.failure.is_none() {
            self.failure = self.append(stream, data).err();
        }
    }
}

/// A piece of recorded output.
#[derive(Debug, PartialEq, Eq)]
pub enum Chunk<'a> {
    Data(OutputStream, &'a [u8]),
    /// Output was dropped here because of the size limit.
    Gap,
}

/// Reads the recorded output, and on later calls whatever has been added since.
pub struct Replay {
    directory: PathBuf,
    index: u64,
    offset: u64,
}

impl Replay {
    pub fn new(directory: PathBuf) -> Self {
        Self {
            directory,
            index: 0,
            offset: 0,
        }
    }

    fn next_segment(&self) -> Option<u64> {
        let names = fs::read_dir(&self.directory)
            .ok()?
            .flatten()
            .map(|entry| entry.file_name());
        let indexes = names.filter_map(|name| name.to_str()?.strip_prefix("output.")?.parse().ok());
        indexes.filter(|index| *index > self.index).min()
    }

    pub fn read(&mut self, mut take: impl FnMut(Chunk) -> io::Result<()>) -> io::Result<()> {
        loop {
            // If a later segment exists now, the present one is complete when it is read below.
            let next = self.next_segment();
            let mut bytes = Vec::new();
            let was_deleted = match File::open(segment_path(&self.directory, self.index)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                file => {
                    let mut file = file?;
                    file.seek(SeekFrom::Start(self.offset))?;
                    file.take(2 * SEGMENT_SIZE).read_to_end(&mut bytes)?;
                    false
                }
            };
            let mut rest = &bytes[..];
            while let Some(([stream, length @ ..], body)) = rest.split_first_chunk::<HEADER_SIZE>()
                && let Some((data, after)) =
                    body.split_at_checked(u32::from_be_bytes(*length) as usize)
            {
                let is_stdout = *stream == OutputStream::Stdout as u8;
                take(Chunk::Data(
                    if is_stdout {
                        OutputStream::Stdout
                    } else {
                        OutputStream::Stderr
                    },
                    data,
                ))?;
                rest = after;
            }
            self.offset += (bytes.len() - rest.len()) as u64;
            let Some(next) = next else { return Ok(()) };
            if was_deleted || next > self.index + 1 {
                take(Chunk::Gap)?;
            }
            (self.index, self.offset) = (next, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the first byte of each new chunk, and 255 for a gap.
    fn first_bytes(replay: &mut Replay) -> Vec<u8> {
        let mut found = Vec::new();
        replay
            .read(|chunk| {
                found.write_all(if let Chunk::Data(_, data) = chunk {
                    &data[..1]
                } else {
                    &[255]
                })
            })
            .unwrap();
        found
    }

    #[test]
    fn long_output_keeps_its_beginning_and_its_end() {
        let directory = tempfile::tempdir().unwrap();
        let mut recorder = Recorder::new(directory.path().into());
        let mut follower = Replay::new(directory.path().into());
        for number in 0..9 {
            recorder.record(OutputStream::Stdout, &vec![number; 2 << 20]);
            assert_eq!(first_bytes(&mut follower), [number]);
        }
        assert_eq!(
            first_bytes(&mut Replay::new(directory.path().into())),
            [0, 1, 255, 6, 7, 8]
        );
    }
}
