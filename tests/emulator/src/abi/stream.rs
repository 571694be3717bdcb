//! Streams, events and graphs.

use std::ffi::c_uint;

use super::gate::gate;
use super::process::{call_and_wait, call_in_context};
use super::{Code, Out, put};
use crate::driver::{CaptureMode, Completion, Handle};
use crate::error::{Status, ensure, error, unsupported};

const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_BLOCKING_SYNC: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const GRAPH_AUTO_FREE_ON_LAUNCH: u64 = 1;
const GRAPH_UPLOAD: u64 = 2;
const GRAPH_USE_NODE_PRIORITY: u64 = 8;

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: c_uint) -> Code {
    gate!(cuStreamCreate);
    call_in_context(|context| {
        ensure!(flags <= STREAM_NON_BLOCKING, InvalidValue, "a stream has no flags {flags:#x}");
        put(stream, context.create_stream(flags != STREAM_NON_BLOCKING))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Code {
    gate!(cuStreamDestroy);
    call_in_context(|context| context.destroy_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Code {
    gate!(cuStreamSynchronize);
    call_and_wait(|context| context.synchronize_stream(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: Handle) -> Code {
    gate!(cuStreamQuery);
    call_in_context(|context| context.stream_completion(stream).and_then(|end| context.require_passed(end)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) -> Code {
    gate!(cuStreamWaitEvent);
    call_in_context(|context| {
        ensure!(flags == 0, unsupported!("waiting for an event with flags {flags:#x}"));
        context.wait_for_event(stream, event)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<Handle>, flags: c_uint) -> Code {
    gate!(cuEventCreate);
    call_in_context(|context| {
        ensure!(
            flags & !(EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING) == 0,
            unsupported!("an event with flags {flags:#x}")
        );
        put(event, context.create_event(flags & EVENT_DISABLE_TIMING == 0))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Code {
    gate!(cuEventDestroy);
    call_in_context(|context| context.destroy_event(event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    gate!(cuEventRecord);
    call_in_context(|context| context.record_event(event, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: Handle) -> Code {
    gate!(cuEventQuery);
    call_in_context(|context| context.event_completion(event)?.map_or(Ok(()), |end| context.require_passed(end)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Code {
    gate!(cuEventSynchronize);
    call_and_wait(|context| {
        let completion = context.event_completion(event)?.unwrap_or(Completion::At(0.0));
        Ok(context.wait_until(completion))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Code {
    gate!(cuEventElapsedTime);
    call_in_context(|context| put(milliseconds, context.elapsed_ms(start, end)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Code {
    cuEventElapsedTime(milliseconds, start, end)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: c_uint) -> Code {
    gate!(cuStreamBeginCapture);
    call_in_context(|context| {
        let known = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed].get(mode as usize).copied();
        context.begin_capture(stream, known.ok_or_else(|| error!(InvalidValue, "there is no capture mode {mode}"))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Code {
    gate!(cuStreamEndCapture);
    call_in_context(|context| {
        let outcome = context.end_capture(stream);
        put(graph, outcome.clone().unwrap_or(Handle(0))).and(outcome.map(drop))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<c_uint>) -> Code {
    gate!(cuStreamIsCapturing);
    const INVALIDATED: c_uint = 2;
    call_in_context(|context| match context.is_capturing(stream) {
        Err(error) if error.status == Status::CaptureInvalidated => put(status, INVALIDATED),
        outcome => put(status, outcome?.into()),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) -> Code {
    gate!(cuGraphInstantiateWithFlags);
    call_in_context(|context| {
        ensure!(flags & GRAPH_UPLOAD == 0, InvalidValue, "only cuGraphInstantiateWithParams takes the upload flag");
        let known = flags & !(GRAPH_AUTO_FREE_ON_LAUNCH | GRAPH_USE_NODE_PRIORITY) == 0;
        ensure!(known, unsupported!("a graph with flags {flags:#x}"));
        put(executable, context.instantiate(graph)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Code {
    gate!(cuGraphUpload);
    call_in_context(|context| context.upload_graph(executable, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Code {
    gate!(cuGraphLaunch);
    call_in_context(|context| context.launch_graph(executable, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    gate!(cuGraphDestroy);
    call_in_context(|context| context.destroy_graph(graph))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: Handle) -> Code {
    gate!(cuGraphExecDestroy);
    call_in_context(|context| context.destroy_executable(executable))
}
