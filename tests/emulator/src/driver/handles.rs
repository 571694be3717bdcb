//! Opaque handles. None is ever issued twice, so a stale one, or one of another kind or context, is refused.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Result, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// Small values are left for the default streams and for contexts.
static NEXT: AtomicUsize = AtomicUsize::new(0x1_0000);

pub struct Table<T>(HashMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, object: T) -> Handle {
        let handle = Handle(NEXT.fetch_add(16, Ordering::Relaxed));
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.0.get(&handle).ok_or(Status::InvalidHandle.into())
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(Status::InvalidHandle.into())
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or(Status::InvalidHandle.into())
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.values_mut()
    }
}
