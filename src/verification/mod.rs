//! Tests of the whole library that need its private parts. None of this is in a build for users.

mod contract;
mod fairness;
mod fleets;
mod formats;
mod rig;
mod simulation;
mod slots;
mod together;
mod waiting;
