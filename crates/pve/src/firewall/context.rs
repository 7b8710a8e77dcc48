//! What a parser needs to know besides the text of the file.

use super::file::{File, Kind};
use super::names::Services;
use super::release::Release;

/// Which file is being read, and what it may refer to.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub kind: Kind,
    pub path: &'a str,
    pub cluster: Option<&'a File>,
    pub services: &'a Services,
    pub release: Release,
}
