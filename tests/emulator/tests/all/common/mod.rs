//! A context with a stream, and shorthand for running hand-written PTX on it.

pub mod rank;

use std::mem::MaybeUninit;
use std::sync::Arc;

use rstar_emulator::abi::{Code, Out};
use rstar_emulator::config::{Config, Model};
use rstar_emulator::driver::{CaptureMode, Context, Handle, Shape};
use rstar_emulator::error::{Error, Result, Status};
use rstar_emulator::tensor_map::TiledArguments;

pub struct Rig {
    pub context: Context,
    pub stream: Handle,
}

/// A module whose kernel `test` starts with its two parameters in `%a` and `%b`, and `%tid.x` in `%t`.
/// `%own` points to the thread's own word of `%a`.
pub fn module(body: &str) -> String {
    format!(
        ".version 8.0
        .target sm_90
        .address_size 64
        .extern .shared .align 1024 .b8 dynamic[];
        .visible .entry test(.param .u64 a, .param .u64 b) {{
            .reg .pred %p<4>;
            .reg .b16 %h<2>;
            .reg .b32 %t, %r<16>;
            .reg .b64 %a, %b, %own, %d<4>;
            ld.param.u64 %a, [a];
            ld.param.u64 %b, [b];
            mov.u32 %t, %tid.x;
            mad.wide.u32 %own, %t, 4, %a;
            {body}
            ret;
        }}"
    )
}

pub fn shape(blocks: u32, threads: u32) -> Shape {
    Shape {
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        cluster: [1; 3],
        dynamic_shared_bytes: 0,
        is_dependent: false,
    }
}

/// A map of bytes with no swizzle, for a test to alter.
pub fn byte_map<'a>(address: u64, sizes: &'a [u64], strides: &'a [u64], box_sizes: &'a [u32]) -> TiledArguments<'a> {
    TiledArguments {
        data_type: 0,
        address,
        sizes,
        strides,
        box_sizes,
        element_strides: &[1, 1],
        interleave: 0,
        swizzle: 0,
        l2_promotion: 0,
        out_of_bounds_fill: 0,
    }
}

/// The value that a successful call fills in.
pub fn get<T>(call: impl FnOnce(Out<T>) -> Code) -> T {
    let mut value = MaybeUninit::uninit();
    assert_eq!(call(Some(&mut value)), 0);
    // SAFETY: the call succeeded, so it wrote the value.
    unsafe { value.assume_init() }
}

pub fn status<T>(outcome: Result<T>) -> Status {
    outcome.map_or_else(|error| error.status, |_| Status::Success)
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Config::new(Model::B200))
    }

    pub fn with(config: Config) -> Self {
        Self::on_gpu(config, 0)
    }

    /// Its host takes no time, so events show the GPU's work alone.
    pub fn on_gpu(config: Config, index: usize) -> Self {
        Self::on_host(Config { host_ns: 0.0, ..config }, index)
    }

    pub fn on_host(config: Config, index: usize) -> Self {
        let mut context = Context::new(Arc::new(config), index);
        Self { stream: context.create_stream(false), context }
    }

    pub fn function(&mut self, body: &str) -> Handle {
        let module = self.context.load_module(module(body).as_bytes()).unwrap();
        self.context.function(module, "test").unwrap()
    }

    pub fn allocate(&mut self, bytes: usize) -> u64 {
        self.context.allocate(bytes, None).unwrap()
    }

    pub fn upload(&mut self, bytes: &[u8]) -> u64 {
        let address = self.allocate(bytes.len());
        self.context.copy_to_device(address, bytes, None).unwrap();
        address
    }

    pub fn words(&mut self, address: u64, count: usize) -> Vec<u32> {
        assert_eq!(self.context.failure(), None);
        let mut bytes = vec![0; 4 * count];
        self.context.copy_to_host(&mut bytes, address, None).unwrap().wait();
        bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
    }

    pub fn launch(&mut self, function: Handle, shape: Shape, [a, b]: [u64; 2]) -> Result<()> {
        self.context.launch(function, shape, &[&a.to_le_bytes(), &b.to_le_bytes()], self.stream)
    }

    /// Runs `body` with `%a` pointing to `count` zeroed words and `%b` holding `b`, and returns the words.
    pub fn run(&mut self, body: &str, shape: Shape, count: usize, b: u64) -> Result<Vec<u32>> {
        let (function, out) = (self.function(body), self.upload(&vec![0; 4 * count]));
        self.launch(function, shape, [out, b])?;
        match self.context.failure() {
            Some(failure) => Err(failure.clone()),
            None => Ok(self.words(out, count)),
        }
    }

    /// Captures and instantiates what `queue` puts on the stream.
    pub fn graph(&mut self, queue: impl FnOnce(&mut Self)) -> Handle {
        self.context.begin_capture(self.stream, CaptureMode::ThreadLocal).unwrap();
        queue(self);
        let graph = self.context.end_capture(self.stream).unwrap();
        self.context.instantiate(graph).unwrap()
    }

    /// The microseconds between events around `queue`.
    pub fn time(&mut self, queue: impl FnOnce(&mut Self)) -> f64 {
        let [start, end] = [(); 2].map(|()| self.context.create_event(true));
        self.context.record_event(start, self.stream).unwrap();
        queue(self);
        self.context.record_event(end, self.stream).unwrap();
        self.context.synchronize().unwrap().wait();
        f64::from(self.context.elapsed_ms(start, end).unwrap()) * 1e3
    }

    pub fn time_replay(&mut self, graph: Handle) -> f64 {
        self.time(|rig| rig.context.launch_graph(graph, rig.stream).unwrap())
    }
}

/// The error with which one block of `threads` stops on `body`.
pub fn failure_of(body: &str, threads: u32) -> Error {
    let shape = Shape { dynamic_shared_bytes: 1024, ..shape(1, threads) };
    Rig::new().run(body, shape, threads as usize, 0).unwrap_err()
}
