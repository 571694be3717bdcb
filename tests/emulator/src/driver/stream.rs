//! Streams and their capture. The work of all streams runs in the order in which it is submitted.

use std::thread::{self, ThreadId};

use super::backlog::Step;
use super::graph::Work;
use super::{Completion, Context, Handle};
use crate::error::{Result, Status, ensure, error};

pub const DEFAULT_STREAM: Handle = Handle(0);
/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` are 1 and 2.
const LAST_DEFAULT_STREAM: usize = 2;

/// Which threads a capture forbids to allocate, free or copy synchronously.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    pub work: Vec<Work>,
    invalidated: bool,
}

pub struct Stream {
    /// Whether it synchronises with the default stream.
    blocking: bool,
    capture: Option<Capture>,
    /// A stream that has only ever copied to the host uses a copy engine, and waits for no other stream.
    has_work: bool,
}

impl Context {
    pub fn create_stream(&mut self, blocking: bool) -> Handle {
        self.streams.insert(Stream { blocking, capture: None, has_work: false })
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> Result<()> {
        self.streams.remove(stream).map(drop)
    }

    pub fn stream_completion(&mut self, stream: Handle) -> Result<Completion> {
        self.check_health()?;
        self.forbid_capture(stream, "synchronising a stream")?;
        if self.runs_aside(stream) { Ok(Completion::At(self.host_ns())) } else { self.completion() }
    }

    pub fn synchronize_stream(&mut self, stream: Handle) -> Result<Completion> {
        let completion = self.stream_completion(stream)?;
        Ok(self.wait_until(completion))
    }

    pub(super) fn runs_aside(&self, stream: Handle) -> bool {
        self.streams.get(stream).is_ok_and(|stream| !stream.blocking && !stream.has_work)
    }

    pub(super) fn note_work(&mut self, stream: Handle) {
        if let Ok(stream) = self.streams.get_mut(stream) {
            stream.has_work = true;
        }
    }

    pub fn begin_capture(&mut self, stream: Handle, mode: CaptureMode) -> Result<()> {
        ensure!(stream.0 > LAST_DEFAULT_STREAM, CaptureUnsupported, "the default stream cannot be captured");
        let capture = &mut self.streams.get_mut(stream)?.capture;
        ensure!(capture.is_none(), IllegalState, "the stream is already being captured");
        *capture = Some(Capture { mode, thread: thread::current().id(), work: Vec::new(), invalidated: false });
        Ok(())
    }

    /// Returns the graph.
    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let capture = self.streams.get_mut(stream)?.capture.take();
        let capture = capture.ok_or_else(|| error!(IllegalState, "the stream is not being captured"))?;
        ensure!(
            capture.mode == CaptureMode::Relaxed || capture.thread == thread::current().id(),
            Status::CaptureWrongThread
        );
        ensure!(!capture.invalidated, Status::CaptureInvalidated);
        Ok(self.graphs.insert(capture.work))
    }

    /// The capture that takes this stream's work, if there is one.
    pub(super) fn capture(&mut self, stream: Handle) -> Result<Option<&mut Capture>> {
        if stream.0 <= LAST_DEFAULT_STREAM {
            let outcome = self.interrupt_captures("using the default stream", |stream| stream.blocking);
            return outcome.map(|()| None).map_err(|_| Status::CaptureImplicit.into());
        }
        let capture = self.streams.get_mut(stream)?.capture.as_mut();
        ensure!(!capture.as_ref().is_some_and(|capture| capture.invalidated), Status::CaptureInvalidated);
        Ok(capture)
    }

    pub fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        self.capture(stream).map(|capture| capture.is_some())
    }

    /// Fails, and spoils the capture, if this stream is being captured.
    pub(super) fn forbid_capture(&mut self, stream: Handle, action: &str) -> Result<()> {
        let Some(capture) = self.capture(stream)? else { return Ok(()) };
        capture.invalidated = true;
        Err(error!(CaptureUnsupported, "{action} is not allowed during capture"))
    }

    /// The same, for the calls that a capture's mode may forbid on any stream.
    pub(super) fn forbid_unsafe_call(&mut self, action: &str) -> Result<()> {
        self.interrupt_captures(action, |stream| {
            stream.capture.as_ref().is_some_and(|capture| match capture.mode {
                CaptureMode::Global => true,
                CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
                CaptureMode::Relaxed => false,
            })
        })
    }

    pub(super) fn interrupt_captures(&mut self, action: &str, affects: impl Fn(&Stream) -> bool) -> Result<()> {
        let mut outcome = Ok(());
        for capture in self.streams.values_mut().filter(|stream| affects(stream)).flat_map(|stream| &mut stream.capture)
        {
            capture.invalidated = true;
            outcome = Err(error!(CaptureUnsupported, "{action} is not allowed during capture"));
        }
        outcome
    }

    /// Runs the work, or adds it to the stream's capture.
    pub(super) fn enqueue(&mut self, stream: Handle, work: Work) -> Result<()> {
        self.check_health()?;
        if let Some(capture) = self.capture(stream)? {
            capture.work.push(work);
        } else {
            self.note_work(stream);
            self.submit([Step::Run(work)]);
        }
        Ok(())
    }
}
