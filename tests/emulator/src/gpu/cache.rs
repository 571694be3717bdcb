//! The L2: fully associative, least recently used, write-back, in lines of 64 bytes.
//!
//! It holds runs of lines, so an access costs the host the same whatever its length.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

/// What HBM moves at a time.
pub const LINE_BYTES: u64 = 64;

/// Lines that were last used together, from the lowest up.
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
    /// The time and the lines of each access, oldest first. Lines used again since are skipped at eviction.
    uses: VecDeque<(u64, Range<u64>)>,
    time: u64,
}

impl Cache {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, held: 0, runs: BTreeMap::new(), uses: VecDeque::new(), time: 0 }
    }

    /// Goes through the bytes in order, and returns the traffic to and from DRAM. A write fetches nothing.
    pub fn access(&mut self, bytes: Range<u64>, write: bool) -> u64 {
        self.forget_stale_uses();
        let (mut start, end) = (bytes.start / LINE_BYTES * LINE_BYTES, bytes.end.next_multiple_of(LINE_BYTES));
        self.time += 1;
        self.uses.push_back((self.time, start..end));

        let (first, mut traffic) = (start, 0);
        while start < end {
            let fresh = Run { start, dirty: write, used_at: self.time };
            start = match self.runs.range_mut(start + 1..).next() {
                Some((&run_end, run)) if run.start <= start => {
                    let (old, hit) = (*run, Run { dirty: run.dirty || write, ..fresh });
                    if end < run_end {
                        run.start = end;
                        self.runs.insert(end, hit);
                    } else {
                        *run = hit;
                    }
                    if old.start < start {
                        self.runs.insert(start, old);
                    }
                    end.min(run_end)
                }
                next => {
                    let gap_end = next.map_or(end, |(_, run)| run.start.min(end));
                    self.runs.insert(gap_end, fresh);
                    self.held += gap_end - start;
                    traffic += self.evict() + if write { 0 } else { gap_end - start };
                    gap_end
                }
            };
            if fresh.start > first {
                self.join(fresh.start, start);
            }
        }
        traffic
    }

    /// Makes one run of the two that end here, if they are alike. Without this, runs would only ever split.
    fn join(&mut self, lower_end: u64, upper_end: u64) {
        if let (Some(&lower), Some(&upper)) = (self.runs.get(&lower_end), self.runs.get(&upper_end))
            && (lower.used_at, lower.dirty) == (upper.used_at, upper.dirty)
        {
            self.runs.remove(&lower_end);
            self.runs.insert(upper_end, lower);
        }
    }

    /// Drops the oldest lines until the rest fit, and returns the bytes written back.
    fn evict(&mut self) -> u64 {
        let mut written = 0;
        while self.held > self.capacity {
            let (time, lines) = self.uses.front().expect("what is held was used");
            let mut within = self.runs.range_mut(lines.start + 1..).take_while(|(end, _)| **end <= lines.end);
            let Some((&end, run)) = within.find(|(_, run)| run.used_at == *time) else {
                self.uses.pop_front();
                continue;
            };
            let dropped = (end - run.start).min(self.held - self.capacity);
            written += if run.dirty { dropped } else { 0 };
            run.start += dropped;
            self.held -= dropped;
            if run.start == end {
                self.runs.remove(&end);
            }
        }
        written
    }

    /// Only eviction shortens the list of uses, and work that fits in the cache causes none.
    fn forget_stale_uses(&mut self) {
        if self.uses.len() > 64 * (self.runs.len() + 1) {
            self.uses = self.runs.iter().map(|(end, run)| (run.used_at, run.start..*end)).collect();
            self.uses.make_contiguous().sort_by_key(|(time, _)| *time);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_read_hits_unless_the_first_did_not_fit() {
        let mut cache = Cache::new(1024);
        assert_eq!([cache.access(0..1024, false), cache.access(0..1024, false)], [1024, 0]);
        assert_eq!([cache.access(4096..5184, false), cache.access(4096..5184, false)], [1088, 1088]);
    }

    #[test]
    fn a_write_is_paid_for_when_it_is_evicted() {
        let mut cache = Cache::new(1024);
        assert_eq!(cache.access(0..256, true), 0);
        assert_eq!(cache.access(4096..5120, false), 1024 + 256);
    }

    #[test]
    fn pieces_that_are_used_together_become_one_run() {
        let mut cache = Cache::new(1024);
        for piece in 0..8 {
            cache.access(128 * piece..128 * piece + 64, false);
        }
        assert_eq!((cache.access(0..1024, false), cache.runs.len()), (512, 1));
    }

    #[test]
    fn runs_behave_like_a_list_of_single_lines() {
        const LINES: usize = 24;
        let mut cache = Cache::new(LINES as u64 * LINE_BYTES);
        let mut oldest_first: Vec<(u64, bool)> = Vec::new();
        let mut seed = 1u64;
        let mut random = |bound: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % bound
        };
        // Within the narrow span nothing is evicted, so stale uses pile up.
        for span in [4000, 900, 4000].into_iter().flat_map(|span| [span; 10_000]) {
            let (start, longest) = (random(span), 1 + random(span / 2));
            let (end, write) = (start + 1 + random(longest), random(3) == 0);
            let mut moved = 0;
            for line in start / LINE_BYTES..end.div_ceil(LINE_BYTES) {
                let held = oldest_first.iter().position(|(held, _)| *held == line).map(|at| oldest_first.remove(at));
                moved += u64::from(held.is_none() && !write);
                oldest_first.push((line, write || held.is_some_and(|(_, dirty)| dirty)));
                if oldest_first.len() > LINES {
                    moved += u64::from(oldest_first.remove(0).1);
                }
            }
            assert_eq!(cache.access(start..end, write), moved * LINE_BYTES);
        }
    }
}
