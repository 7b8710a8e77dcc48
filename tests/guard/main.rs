//! The pure middle step: configs and policies in, findings and plans out.
#![cfg(test)]

mod dns;
mod firewall_file;
mod isolation;
mod log;
mod names;
mod network;
mod parsers;
mod policy;
mod retention;
mod ruleset;
mod samples;
