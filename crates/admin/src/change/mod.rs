//! Building blocks of the commands that change a container.

pub mod lock;
pub mod section;
pub mod settings;
pub mod steps;
pub mod summary;
