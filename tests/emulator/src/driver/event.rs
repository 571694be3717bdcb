//! Events, which read the virtual clock.

use super::backlog::Step;
use super::{Completion, Context, Handle};
use crate::config::Fault;
use crate::error::{Result, Status, ensure, error, unsupported};

const RESOLUTION_NS: f64 = 500.0;
/// How many times too short the `timer` fault makes every interval.
const TIMER_FAULT_FACTOR: f64 = 50.0;

#[derive(Clone, Copy)]
enum Mark {
    Unrecorded,
    /// Recorded into the capture of this stream, where it has no time.
    Captured(Handle),
    /// Recorded behind work that waits for another rank.
    Queued,
    Recorded {
        ticks: f64,
        completion: Completion,
    },
}

pub struct Event {
    timed: bool,
    mark: Mark,
}

impl Context {
    pub fn create_event(&mut self, timed: bool) -> Handle {
        self.events.insert(Event { timed, mark: Mark::Unrecorded })
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result<()> {
        self.events.remove(event).map(drop)
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> Result<()> {
        let captured = self.is_capturing(stream)?;
        self.events.get_mut(event)?.mark = if captured { Mark::Captured(stream) } else { Mark::Queued };
        // Only an event's latest record counts.
        self.backlog.retain(|step| !matches!(step, Step::Record(earlier) if *earlier == event));
        if !captured {
            self.submit([Step::Record(event)]);
        }
        Ok(())
    }

    /// Gives a queued event its time, unless it has been destroyed.
    pub(super) fn reach_event(&mut self, event: Handle) {
        self.gpu.previous_launch.finish();
        self.gpu.clock.submit();
        let (ticks, completion) = ((self.gpu.clock.now_ns() / RESOLUTION_NS).floor(), self.gpu.clock.completion());
        if let Ok(event) = self.events.get_mut(event) {
            event.mark = Mark::Recorded { ticks, completion };
        }
    }

    /// Work runs in order of submission, so there is never anything to wait for.
    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result<()> {
        match (self.is_capturing(stream)?, self.events.get(event)?.mark) {
            (true, Mark::Captured(origin)) if origin == stream => Ok(()),
            (_, Mark::Captured(_)) => Err(unsupported!("a capture that spans streams")),
            (true, Mark::Queued | Mark::Recorded { .. }) => self
                .forbid_capture(stream, "waiting")
                .map_err(|_| error!(CaptureIsolation, "a capture cannot wait for an event recorded outside it")),
            _ => Ok(()),
        }
    }

    /// `None` for an event that was never recorded, which counts as complete.
    pub fn event_completion(&mut self, event: Handle) -> Result<Option<Completion>> {
        self.work_off_backlog();
        self.check_health()?;
        match self.events.get(event)?.mark {
            Mark::Unrecorded => Ok(None),
            Mark::Captured(_) => Err(Status::CapturedEvent.into()),
            Mark::Queued => Err(Status::NotReady.into()),
            Mark::Recorded { completion, .. } => Ok(Some(completion)),
        }
    }

    pub fn elapsed_ms(&self, start: Handle, end: Handle) -> Result<f32> {
        let (start, end) = (self.ticks(start)?, self.ticks(end)?);
        let slowdown = if self.config().has(&Fault::Timer) { TIMER_FAULT_FACTOR } else { 1.0 };
        Ok(((end - start) * RESOLUTION_NS * 1e-6 / slowdown) as f32)
    }

    fn ticks(&self, event: Handle) -> Result<f64> {
        let event = self.events.get(event)?;
        ensure!(event.timed, InvalidHandle, "the event was created with timing disabled");
        match event.mark {
            Mark::Unrecorded => Err(error!(InvalidHandle, "the event was never recorded")),
            Mark::Captured(_) => Err(Status::CapturedEvent.into()),
            Mark::Queued => Err(Status::NotReady.into()),
            Mark::Recorded { ticks, completion } => self.require_passed(completion).map(|()| ticks),
        }
    }
}
