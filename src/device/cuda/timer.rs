//! Times graph replays between events, and finds the clock that they ran at.
//!
//! Replays can be queued beyond those that the host waits for. The GPU then works on while the host reads the times,
//! reports them and builds the next graph.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream};
use statrs::statistics::{Data, Median};

use super::buffer::Buffer;
use super::built::built;
use super::host_clock;
use super::launch::{Function, argument};
use super::status::{Named, wait_for};
use crate::device::{Batch, DeviceError, Replays, unplanned};
use crate::spec::units::{Mhz, Micros};

/// Long enough for the host to queue the first event and replay, so that no sample includes launch latency.
const HOLD_NS: u32 = 50_000;
/// The stamps go round a ring, which outlasts all the replays that can be in the queue.
const STAMP_SLOTS: u64 = 4 * Replays::MOST as u64;

/// The SM, its cycle count and the time in nanoseconds, as in `kernels/probe/stamp.cu`.
type Stamp = [u64; 3];

/// One replay in the stream: a stamp, `start`, the graph, `end`, a stamp, `stamped`.
/// Back to back, one replay's second stamp and `stamped` are the next one's first stamp and `start`.
struct QueuedSample {
    graph: Rc<CudaGraph>,
    start: Rc<CudaEvent>,
    end: CudaEvent,
    stamped: Rc<CudaEvent>,
    /// The slots of the two stamps.
    slots: [u64; 2],
}

/// The two clocks since the queue was last empty. The host's starts first and is read last, so it is never behind.
#[derive(Default)]
struct Elapsed {
    host_start: Duration,
    /// `None` until the first sample since then has been read.
    device: Option<Micros>,
}

pub struct Timer {
    /// Queued and not yet read, the oldest first. Those of an earlier graph only kept the GPU busy.
    queue: VecDeque<QueuedSample>,
    graph: Option<Rc<CudaGraph>>,
    /// The end and the length of the last sample that was read.
    last_end: Option<CudaEvent>,
    last_time: Micros,
    elapsed: Elapsed,
    stream: Arc<CudaStream>,
    /// A copy on this stream does not wait for the queue.
    side_stream: Arc<CudaStream>,
    stamp: Function,
    /// A stamp for each SM, in each slot.
    stamps: Buffer,
    next_slot: u64,
}

impl Timer {
    pub fn new(stream: &Arc<CudaStream>, sms: u32) -> Result<Self, DeviceError> {
        Ok(Self {
            queue: VecDeque::new(),
            graph: None,
            last_end: None,
            last_time: Micros(0.0),
            elapsed: Elapsed::default(),
            stream: stream.clone(),
            side_stream: stream.context().new_stream().named("cuStreamCreate")?,
            stamp: Function::of_portable(stream, &built()?.stamp, sms, 1)?,
            stamps: Buffer::new(stream, STAMP_SLOTS * u64::from(sms) * size_of::<Stamp>() as u64)?,
            next_slot: 0,
        })
    }

    /// Tries each driver call that verifying and timing need, so that a later failure can be blamed on a kernel.
    pub fn checked(mut self) -> Result<Self, DeviceError> {
        self.stamps.write(0, &[0; size_of::<Stamp>()])?;
        self.stamps.set(size_of::<Stamp>() as u64, 0)?;
        self.load(self.capture(|| self.stamp_into(0, 0))?);
        self.replay(Replays { samples: 1, ahead: 1 })?;
        self.replay(Replays { samples: 1, ahead: 0 })?;
        self.unload();
        // cudarc keeps a destructor's error for the next call.
        self.stream.context().check_err().named("cuEventDestroy, cuGraphExecDestroy or cuGraphDestroy").map(|()| self)
    }

    /// A graph of whatever `launch` queues on the stream.
    pub fn capture(&self, launch: impl FnOnce() -> Result<(), DeviceError>) -> Result<CudaGraph, DeviceError> {
        self.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .named("cuStreamBeginCapture")?;
        let launched = launch();
        // The capture is ended even after a failure, or the stream would stay unusable.
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        launched?;
        let graph = graph.named("cuStreamEndCapture or cuGraphInstantiateWithFlags")?;
        let graph = graph.ok_or_else(|| unplanned("a capture gave no graph"))?;
        graph.upload().named("cuGraphUpload")?;
        Ok(graph)
    }

    /// Makes `graph` the one that is replayed.
    pub fn load(&mut self, graph: CudaGraph) {
        self.graph = Some(Rc::new(graph));
    }

    /// Where replays are kept queued, queues enough of them to last for `time`.
    pub fn stay_busy_for(&mut self, time: Micros) -> Result<(), DeviceError> {
        let Some(graph) = self.graph.clone().filter(|_| !self.queue.is_empty()) else { return Ok(()) };
        self.fill_queue(&graph, ((time / self.last_time).ceil() as usize).min(Replays::MOST as usize))
    }

    /// For a graph that names memory or tables that are about to change. Its queued replays still run.
    pub fn unload(&mut self) {
        self.graph = None;
    }

    pub fn is_loaded(&self) -> bool {
        self.graph.is_some()
    }

    /// Lets the queue run dry, and leaves the GPU idle for `time`.
    pub fn rest(&mut self, time: Duration) -> Result<(), DeviceError> {
        wait_for(&self.stream)?;
        self.queue.clear();
        host_clock::sleep(time);
        Ok(())
    }

    pub fn replay(&mut self, Replays { samples, ahead }: Replays) -> Result<Batch, DeviceError> {
        let graph = self.graph.clone().ok_or_else(|| unplanned("nothing was recorded"))?;
        if samples == 0 || samples + ahead > Replays::MOST {
            return Err(unplanned("a batch is empty, or too long for the timer"));
        }
        let outdated = self.queue.iter().take_while(|sample| !Rc::ptr_eq(&sample.graph, &graph)).count();
        let end = outdated + samples as usize;
        self.fill_queue(&graph, end + ahead as usize)?;
        self.queue[end - 1].stamped.synchronize().named("cuEventSynchronize")?;
        let host_elapsed = Micros::from(host_clock::now().saturating_sub(self.elapsed.host_start));

        let before = self.read_stamps(self.queue[outdated].slots[0])?;
        let after = self.read_stamps(self.queue[end - 1].slots[1])?;
        let (mut times, mut idle) = (Vec::new(), Micros(0.0));
        for _ in 0..end {
            let (time, gap) = self.read_oldest()?;
            times.push(time);
            idle = idle + gap;
        }
        times.drain(..outdated);
        // These samples' part of the host's time. It keeps its ratio to a timer that is wrong.
        let share = times.iter().copied().sum::<Micros>() / self.elapsed.device.unwrap_or_default();
        let host_time = host_elapsed * if share > 0.0 { share } else { 1.0 };
        Ok(Batch { times, host_time, idle: Some(idle), clock: clock_between(&before, &after), ..Batch::default() })
    }

    /// Queues replays of `graph` until the queue is `length` long.
    fn fill_queue(&mut self, graph: &Rc<CudaGraph>, length: usize) -> Result<(), DeviceError> {
        if self.queue.len() >= length {
            return Ok(());
        }
        let has_ended = |last: &QueuedSample| last.end.try_is_complete().named("cuEventQuery");
        let is_dry = self.queue.back().map_or(Ok(true), has_ended)?;
        let mut slot = self.take_stamp(if is_dry { HOLD_NS } else { 0 })?;
        if self.queue.is_empty() {
            self.elapsed = Elapsed { host_start: host_clock::now(), device: None };
        }
        let mut start = Rc::new(self.record_event()?);
        while self.queue.len() < length {
            graph.launch().named("cuGraphLaunch")?;
            let end = self.record_event()?;
            let slots = [slot, self.take_stamp(0)?];
            let stamped = Rc::new(self.record_event()?);
            self.queue.push_back(QueuedSample { graph: graph.clone(), start, end, stamped: stamped.clone(), slots });
            (start, slot) = (stamped, slots[1]);
        }
        Ok(())
    }

    /// The time of the oldest sample, and of the gap between it and the one before.
    fn read_oldest(&mut self) -> Result<(Micros, Micros), DeviceError> {
        let QueuedSample { start, end, .. } = self.queue.pop_front().ok_or_else(|| unplanned("no sample is queued"))?;
        let time = time_between(&start, &end)?;
        let gap = self.last_end.as_ref().map_or(Ok(Micros(0.0)), |last| time_between(last, &start))?;
        self.elapsed.device = Some(self.elapsed.device.map_or(time, |before| before + gap + time));
        (self.last_end, self.last_time) = (Some(end), time);
        Ok((time, gap))
    }

    fn record_event(&self) -> Result<CudaEvent, DeviceError> {
        // cudarc's default is an event that cannot be timed.
        let event = self.stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).named("cuEventCreate")?;
        event.record(&self.stream).named("cuEventRecord").map(|()| event)
    }

    /// Returns its slot.
    fn take_stamp(&mut self, hold_ns: u32) -> Result<u64, DeviceError> {
        let slot = self.next_slot;
        self.next_slot = (slot + 1) % STAMP_SLOTS;
        self.stamp_into(slot, hold_ns).map(|()| slot)
    }

    fn stamp_into(&self, slot: u64, hold_ns: u32) -> Result<(), DeviceError> {
        let bytes = self.stamps.len() / STAMP_SLOTS;
        let address = self.stamps.span(slot * bytes, bytes)?;
        // SAFETY: these are the parameters of kernels/probe/stamp.cu, which writes one stamp a block into the span.
        unsafe { self.stamp.launch(&mut [argument(&address), argument(&hold_ns)]) }
    }

    fn read_stamps(&self, slot: u64) -> Result<Vec<Stamp>, DeviceError> {
        let mut stamps = vec![Stamp::default(); self.stamp.blocks() as usize];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut stamps);
        self.stamps.read_on(&self.side_stream, slot * bytes.len() as u64, bytes)?;
        Ok(stamps)
    }
}

fn time_between(start: &CudaEvent, end: &CudaEvent) -> Result<Micros, DeviceError> {
    let milliseconds = start.elapsed_ms(end).named("cuEventSynchronize or cuEventElapsedTime")?;
    Ok(Micros::from_millis(milliseconds.into()))
}

/// Each SM counts its own cycles, so only two stamps from the same SM can be subtracted.
fn clock_between(before: &[Stamp], after: &[Stamp]) -> Option<Mhz> {
    let rate = |&[sm, cycles, nanoseconds]: &Stamp| {
        let [_, first_cycles, first_nanoseconds] = *before.iter().find(|stamp| stamp[0] == sm)?;
        let elapsed = nanoseconds.checked_sub(first_nanoseconds).filter(|&elapsed| elapsed > 0)?;
        Some(cycles.checked_sub(first_cycles)? as f64 / elapsed as f64 * 1e3)
    };
    let rates: Vec<_> = after.iter().filter_map(rate).collect();
    (!rates.is_empty()).then(|| Mhz(Data::new(rates).median()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stamps_are_paired_by_sm() {
        let before = [[0, 100, 0], [1, 900_000, 0]];
        assert_eq!(clock_between(&before, &[[1, 901_500, 1000], [7, 5, 1000]]), Some(Mhz(1500.0)));
        assert_eq!(clock_between(&before, &[[7, 5, 1000]]), None);
    }
}
