//! The emulator's own tests, as one binary. They need no nvcc.

mod clock;
mod common;
mod cublaslt;
mod driver;
mod exports;
mod instructions;
mod nvml;
mod peers;
mod pipelines;
mod products;
mod races;
mod ranks;
mod script;
mod tensor_copies;
