//! The inbox of dead and discarded jobs.
