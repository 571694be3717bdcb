//! The L2: fully associative, least recently used, write-back, in sectors of 32 bytes.
//!
//! It holds runs of sectors, so an access costs the host the same whatever its length.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

const SECTOR_BYTES: u64 = 32;

/// Sectors that were last used together, from the lowest up.
#[derive(Clone, Copy)]
struct Run {
    start: u64,
    dirty: bool,
    used_at: u64,
}

pub struct Cache {
    capacity: u64,
    held: u64,
    /// Keyed by their end, which stays put while eviction eats them from below.
    runs: BTreeMap<u64, Run>,
    /// The time of use and the end of each run: the first is the next to go.
    queue: BTreeSet<(u64, u64)>,
    time: u64,
}

impl Cache {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, held: 0, runs: BTreeMap::new(), queue: BTreeSet::new(), time: 0 }
    }

    /// Goes through the bytes in order, and returns the traffic to and from DRAM. A write fetches nothing.
    pub fn access(&mut self, bytes: Range<u64>, write: bool) -> u64 {
        let (mut start, end) = (bytes.start / SECTOR_BYTES * SECTOR_BYTES, bytes.end.next_multiple_of(SECTOR_BYTES));
        let mut traffic = 0;
        self.time += 1;
        while start < end {
            start = match self.runs.range(start + 1..).next().map(|(run_end, run)| (*run_end, *run)) {
                Some((run_end, run)) if run.start <= start => {
                    self.refresh(start..end.min(run_end), run, run_end, write);
                    end.min(run_end)
                }
                next => {
                    let gap_end = next.map_or(end, |(_, run)| run.start.min(end));
                    self.insert(gap_end, Run { start, dirty: write, used_at: self.time });
                    self.held += gap_end - start;
                    traffic += self.evict() + if write { 0 } else { gap_end - start };
                    gap_end
                }
            };
        }
        traffic
    }

    /// Makes a part of a run the most recently used.
    fn refresh(&mut self, part: Range<u64>, run: Run, run_end: u64, write: bool) {
        if run.start < part.start {
            self.insert(part.start, run);
        }
        if part.end < run_end {
            self.runs.insert(run_end, Run { start: part.end, ..run });
        } else {
            self.queue.remove(&(run.used_at, run_end));
        }
        self.insert(part.end, Run { start: part.start, dirty: run.dirty || write, used_at: self.time });
    }

    fn insert(&mut self, end: u64, mut run: Run) {
        if let Some(&below) = self.runs.get(&run.start)
            && (below.used_at, below.dirty) == (run.used_at, run.dirty)
        {
            self.runs.remove(&run.start);
            self.queue.remove(&(below.used_at, run.start));
            run.start = below.start;
        }
        self.runs.insert(end, run);
        self.queue.insert((run.used_at, end));
    }

    /// Drops the oldest sectors until the rest fit, and returns the bytes written back.
    fn evict(&mut self) -> u64 {
        let mut written = 0;
        while self.held > self.capacity {
            let &(_, end) = self.queue.first().expect("what is held is in a run");
            let run = self.runs.get_mut(&end).expect("the queue names only runs");
            let dropped = (end - run.start).min(self.held - self.capacity);
            written += if run.dirty { dropped } else { 0 };
            run.start += dropped;
            self.held -= dropped;
            if run.start == end {
                self.runs.remove(&end);
                self.queue.pop_first();
            }
        }
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_read_hits_unless_the_first_did_not_fit() {
        let mut cache = Cache::new(1024);
        assert_eq!([cache.access(0..1024, false), cache.access(0..1024, false)], [1024, 0]);
        assert_eq!([cache.access(4096..5152, false), cache.access(4096..5152, false)], [1056, 1056]);
    }

    #[test]
    fn a_write_is_paid_for_when_it_is_evicted() {
        let mut cache = Cache::new(1024);
        assert_eq!(cache.access(0..256, true), 0);
        assert_eq!(cache.access(4096..5120, false), 1024 + 256);
    }

    #[test]
    fn runs_behave_like_a_list_of_single_sectors() {
        const SECTORS: usize = 24;
        let mut cache = Cache::new(SECTORS as u64 * SECTOR_BYTES);
        let mut oldest_first: Vec<(u64, bool)> = Vec::new();
        let mut seed = 1u64;
        let mut random = |bound: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % bound
        };
        for _ in 0..20_000 {
            let (start, longest) = (random(2000), 1 + random(1000));
            let (end, write) = (start + 1 + random(longest), random(3) == 0);
            let mut moved = 0;
            for sector in start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES) {
                let held = oldest_first.iter().position(|(held, _)| *held == sector).map(|at| oldest_first.remove(at));
                moved += u64::from(held.is_none() && !write);
                oldest_first.push((sector, write || held.is_some_and(|(_, dirty)| dirty)));
                if oldest_first.len() > SECTORS {
                    moved += u64::from(oldest_first.remove(0).1);
                }
            }
            assert_eq!(cache.access(start..end, write), moved * SECTOR_BYTES);
        }
    }
}
