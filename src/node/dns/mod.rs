//! The sockets that catch a container's DNS, and the queries that the node sends for it.

pub mod intercept;
pub mod reach;
pub mod resolv_conf;
pub mod upstream;
