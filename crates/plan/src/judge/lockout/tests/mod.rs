mod findings;
mod fixtures;
