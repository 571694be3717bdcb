//! The group that a thread is building. An operation outside one is a group by itself.

use std::cell::RefCell;

use super::communicator::{self, Operation};
use crate::driver::Handle;
use crate::error::ensure;
use crate::nccl::{Answer, Exchange, Failure, Outcome, Team, failure};

#[derive(Default)]
struct Group {
    depth: usize,
    /// With its communicator and stream.
    work: Option<(Handle, Handle, Exchange)>,
    /// A call that fails spoils its group.
    failure: Option<Failure>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

pub fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

pub fn end() -> Answer<Outcome> {
    let outermost = GROUP.with_borrow_mut(|group| {
        ensure!(group.depth > 0, failure!(InvalidUsage, "ncclGroupEnd: not in a group call"));
        group.depth -= 1;
        Answer::Ok((group.depth == 0).then(|| std::mem::take(group)))
    })?;
    match outermost {
        Some(Group { failure: Some(failure), .. }) => Err(failure),
        Some(Group { work: Some((handle, stream, exchange)), .. }) => {
            exchange.check_transfers_to_self()?;
            communicator::begin(handle, Operation::Launch { exchange, stream })
        }
        _ => Ok(Outcome::Success),
    }
}

pub fn forbid(action: &str) -> Answer {
    let outside = GROUP.with_borrow(|group| group.depth == 0);
    ensure!(outside, failure!(InternalError, "{action} within a group is not emulated"));
    Ok(())
}

pub fn add(handle: Handle, stream: Handle, describe: impl FnOnce(&Team, &mut Exchange) -> Answer) -> Answer<Outcome> {
    start();
    let added = GROUP.with_borrow_mut(|group| {
        let add = || {
            let team = communicator::team(handle)?;
            let (first_handle, first_stream, exchange) =
                group.work.get_or_insert_with(|| (handle, stream, Exchange::new(team.clone())));
            let alike = (*first_handle, *first_stream) == (handle, stream);
            ensure!(alike, failure!(InternalError, "a group that spans communicators or streams is not emulated"));
            describe(&team, exchange)
        };
        add().inspect_err(|failure| group.failure = Some(failure.clone()))
    });
    added.and(end())
}
