//! Tests that run the proxy in-process, between a guest and a server on loopback.

mod connections;
mod credentials;
mod harness;
mod relay_bodies;
mod relay_requests;
