//! Workers under faults, on virtual time, from one seed.
