//! Facts and policy in, findings and a plan out. Pure.
#![forbid(unsafe_code)]

pub mod lockout;
