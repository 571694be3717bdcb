//! Shuffles, votes, reductions and elections within a warp.

use super::integer;
use super::warp::{Lanes, Warp};
use crate::error::{Result, ensure};
use crate::ptx::instruction::{Instruction, Shuffle, Vote, WarpOp};

impl Warp<'_> {
    pub fn exchange(&mut self, op: WarpOp, instruction: &Instruction, lanes: Lanes) -> Result<()> {
        let (registers, sources, targets) = (&mut self.registers, &instruction.sources, &instruction.targets);
        let masks = registers.get_all(sources[sources.len() - 1]);
        let stranger = lanes.iter().find(|lane| masks[*lane] >> lane & 1 == 0);
        ensure!(stranger.is_none(), IllegalInstruction, "a lane is missing from its own member mask");
        let peers = |lane: usize| Lanes(masks[lane] as u32 & lanes.0);

        let values = registers.get_all(sources[0]);
        match op {
            WarpOp::Shuffle(mode) => {
                let (steps, bounds) = (registers.get_all(sources[1]), registers.get_all(sources[2]));
                let origin = |lane: usize| shuffle_origin(mode, lane as i32, steps[lane] as i32, bounds[lane] as i32);
                registers.set(targets[0], lanes, |lane| values[origin(lane).unwrap_or(lane)]);
                if let Some(in_range) = targets.get(1) {
                    registers.set(*in_range, lanes, |lane| origin(lane).is_some().into());
                }
            }
            WarpOp::Vote(mode) => {
                let in_favour = registers.holding(sources[0], lanes);
                registers.set(targets[0], lanes, |lane| {
                    let (voters, ayes) = (peers(lane).0, peers(lane).0 & in_favour.0);
                    match mode {
                        Vote::All => (ayes == voters).into(),
                        Vote::Any => (ayes != 0).into(),
                        Vote::Uniform => (ayes == 0 || ayes == voters).into(),
                        Vote::Ballot => ayes.into(),
                    }
                });
            }
            WarpOp::Reduce(op, ty) => registers.set(targets[0], lanes, |lane| {
                let others = peers(lane).iter().filter(|peer| *peer != lane);
                others.fold(values[lane], |total, peer| integer::reduce(op, ty, total, [values[peer], 0]))
            }),
            WarpOp::Elect => {
                registers.set(targets[0], lanes, |lane| peers(lane).first() as u64);
                registers.set(targets[1], lanes, |lane| (lane == peers(lane).first()).into());
            }
        }
        Ok(())
    }
}

/// The lane that `lane` reads from, if that is within its segment.
fn shuffle_origin(mode: Shuffle, lane: i32, step: i32, bounds: i32) -> Option<usize> {
    let (step, clamp, segment) = (step & 31, bounds & 31, bounds >> 8 & 31);
    let limit = lane & segment | clamp & !segment;
    let origin = match mode {
        Shuffle::Up => return (lane - step >= limit).then_some((lane - step) as usize),
        Shuffle::Down => lane + step,
        Shuffle::Butterfly => lane ^ step,
        Shuffle::Index => lane & segment | step & !segment,
    };
    (origin <= limit).then_some(origin as usize)
}
