//! Commit groups: asynchronous work that is left undone until its thread waits for it.

use std::collections::VecDeque;

pub struct Groups<T> {
    committed: VecDeque<Vec<T>>,
    open: Vec<T>,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { committed: VecDeque::new(), open: Vec::new() }
    }
}

impl<T> Groups<T> {
    pub fn push(&mut self, work: T) {
        self.open.push(work);
    }

    pub fn commit(&mut self) {
        self.committed.push_back(std::mem::take(&mut self.open));
    }

    /// Removes the work that must be done for at most `pending` groups to remain.
    pub fn take_due(&mut self, pending: usize) -> impl Iterator<Item = T> {
        self.committed.drain(..self.committed.len().saturating_sub(pending)).flatten()
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> {
        self.committed.drain(..).flatten().chain(self.open.drain(..))
    }
}
