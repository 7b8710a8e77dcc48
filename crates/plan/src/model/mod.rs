//! The data types for facts, findings and plans. This module performs no I/O.

pub mod cluster;
pub mod container_id;
pub mod credentials;
pub mod denial_counts;
pub mod duration;
pub mod entries;
pub mod event;
pub mod facts;
pub mod finding;
mod finding_id;
pub mod fix;
pub mod learned;
pub mod lease;
pub mod mark;
pub mod name;
pub mod net;
pub mod pending;
pub mod plan;
pub mod profile;
pub mod secret;
pub mod size;
pub mod temporary;
pub mod text;
pub mod token_bucket;
