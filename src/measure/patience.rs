//! A deadline that does not run while rstar is suspended, as by Ctrl-Z or a scheduler.

use std::time::{Duration, Instant};

/// Every wait looks at its patience far more often than this, so a longer gap was a suspension.
const LONGEST_GAP: Duration = Duration::from_millis(500);

pub struct Patience {
    left: Duration,
    last_look: Instant,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { left: limit, last_look: Instant::now() }
    }

    pub fn left(&mut self) -> Duration {
        let gap = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        self.left = self.left.saturating_sub(gap.min(LONGEST_GAP));
        self.left
    }
}
