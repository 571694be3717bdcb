//! The release binary against the emulator. `make test` builds both.

mod adapters;
mod calls;
mod compiled;
mod doctor;
mod faults;
mod field;
mod gate;
mod harness;
mod journal;
mod kernels;
mod layers;
mod links;
mod machine;
mod manual;
mod megamoe;
mod native;
mod nodes;
mod pitfalls;
mod planted;
mod power;
mod qualify;
mod races;
mod round_trip;
mod stops;
mod stored;
