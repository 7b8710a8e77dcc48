//! The information that a parser needs in addition to the file's text.

use super::file::{FirewallFile, FirewallFileKind};
use super::names::Services;
use super::release::Release;

/// Identifies the file being parsed, and holds the definitions that the file may refer to.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub kind: FirewallFileKind,
    pub path: &'a str,
    pub cluster: Option<&'a FirewallFile>,
    pub services: &'a Services,
    pub release: Release,
}
