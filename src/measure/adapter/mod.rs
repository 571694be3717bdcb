//! Adapters: programs of the user's that run a layer, as workers. `docs/adapter-protocol.md` has their protocol.

pub mod inspect;
pub mod log;
pub mod program;
pub mod session;
pub mod timers;
pub mod work;
