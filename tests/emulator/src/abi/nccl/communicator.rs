//! Communicators. An operation on one begins with its call, and takes effect at the poll that reports it done.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::abi::process::with_context_of;
use crate::driver::Handle;
use crate::error::ensure;
use crate::nccl::{Answer, Exchange, Failure, Outcome, Team, failure, post};

static COMMUNICATORS: Mutex<BTreeMap<usize, Communicator>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x100);

pub enum Operation {
    Init(JoinHandle<Answer<Team>>),
    /// `child` is where the caller wants the new handle, and is null for a rank with no colour.
    Split {
        job: JoinHandle<Answer<Team>>,
        child: AtomicPtr<Handle>,
        blocking: bool,
    },
    /// The start of a communicator that a split made.
    Adopt(Team),
    Launch {
        exchange: Exchange,
        stream: Handle,
    },
}

impl Operation {
    fn is_running(&self) -> bool {
        matches!(self, Self::Init(job) | Self::Split { job, .. } if !job.is_finished())
    }
}

enum State {
    Ready,
    /// The first poll always finds it in progress, so that a caller which polls once does not get by.
    Busy {
        operation: Operation,
        polled: bool,
    },
    Failed(Failure),
}

struct Communicator {
    ordinal: usize,
    blocking: bool,
    aborted: Arc<AtomicBool>,
    team: Option<Arc<Team>>,
    state: State,
}

fn communicators() -> MutexGuard<'static, BTreeMap<usize, Communicator>> {
    COMMUNICATORS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unknown() -> Failure {
    failure!(InvalidArgument, "the communicator is null, or has been aborted")
}

fn with<T>(handle: Handle, body: impl FnOnce(&mut Communicator) -> Answer<T>) -> Answer<T> {
    body(communicators().get_mut(&handle.0).ok_or_else(unknown)?)
}

pub fn create(ordinal: usize, blocking: bool, aborted: Arc<AtomicBool>, operation: Operation) -> Handle {
    let (handle, state) = (NEXT_HANDLE.fetch_add(16, Ordering::Relaxed), State::Busy { operation, polled: false });
    communicators().insert(handle, Communicator { ordinal, blocking, aborted, team: None, state });
    Handle(handle)
}

pub fn is_blocking(handle: Handle) -> Answer<bool> {
    with(handle, |communicator| Ok(communicator.blocking))
}

/// The team of a communicator that is ready for another operation.
pub fn team(handle: Handle) -> Answer<Arc<Team>> {
    with(handle, |communicator| match (&communicator.state, &communicator.team) {
        (State::Ready, Some(team)) => Ok(Arc::clone(team)),
        (State::Failed(failure), _) => Err(failure.clone()),
        _ => Err(failure!(
            InvalidArgument,
            "Attempt to use communicator before the previous operation returned ncclSuccess"
        )),
    })
}

pub fn begin(handle: Handle, operation: Operation) -> Answer<Outcome> {
    with(handle, |communicator| {
        ensure!(matches!(communicator.state, State::Ready), failure!(InvalidUsage, "the communicator is busy"));
        communicator.state = State::Busy { operation, polled: false };
        Ok(())
    })?;
    finish_if_blocking(handle)
}

pub fn finish_if_blocking(handle: Handle) -> Answer<Outcome> {
    if !is_blocking(handle)? {
        return Ok(Outcome::InProgress);
    }
    while poll(handle)?? == Outcome::InProgress {
        thread::sleep(Duration::from_micros(200));
    }
    Ok(Outcome::Success)
}

/// The inner answer is the communicator's own state.
pub fn poll(handle: Handle) -> Answer<Answer<Outcome>> {
    let (ordinal, operation) = {
        let mut communicators = communicators();
        let communicator = communicators.get_mut(&handle.0).ok_or_else(unknown)?;
        match std::mem::replace(&mut communicator.state, State::Ready) {
            State::Ready => return Ok(Ok(Outcome::Success)),
            State::Busy { operation, polled: true } if !operation.is_running() => (communicator.ordinal, operation),
            State::Busy { operation, .. } => {
                communicator.state = State::Busy { operation, polled: true };
                return Ok(Ok(Outcome::InProgress));
            }
            State::Failed(failure) => {
                communicator.state = State::Failed(failure.clone());
                return Ok(Err(failure));
            }
        }
    };
    let outcome = complete(handle, ordinal, operation);
    with(handle, |communicator| {
        if let Err(failure) = &outcome {
            communicator.state = State::Failed(failure.clone());
        }
        Ok(outcome.map(|()| Outcome::Success))
    })
}

fn complete(handle: Handle, ordinal: usize, operation: Operation) -> Answer {
    let join =
        |job: JoinHandle<_>| job.join().unwrap_or_else(|_| Err(failure!(InternalError, "the emulator itself failed")));
    let adopt = |team| {
        with(handle, |communicator| {
            communicator.team = Some(Arc::new(team));
            Ok(())
        })
    };
    match operation {
        Operation::Init(job) => adopt(join(job)?),
        Operation::Adopt(team) => adopt(team),
        Operation::Launch { exchange, stream } => {
            Ok(with_context_of(ordinal, |context| context.exchange(exchange, stream))?)
        }
        Operation::Split { job, child, blocking } => {
            let (team, child): (Team, _) = (join(job)?, child.into_inner());
            if !child.is_null() {
                let handle = create(ordinal, blocking, team.abort_flag(), Operation::Adopt(team));
                finish_if_blocking(handle)?;
                // SAFETY: as with NCCL, the caller of a split keeps the place valid until the split is done.
                unsafe { child.write(handle) };
            }
            Ok(())
        }
    }
}

/// Also ends its work on any stream.
pub fn abort(handle: Handle) -> Answer {
    communicators().remove(&handle.0).ok_or_else(unknown)?.aborted.store(true, Ordering::Relaxed);
    post::wake();
    Ok(())
}
