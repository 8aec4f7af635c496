//! One suite that the memory and the real adapters must both pass.
