//! Finds the clock reads that only keep a deadline: their values decide nothing but whether the kernel traps.
//!
//! A launch that ends well does the same whatever they read, so its counts can be reused.

use super::Kernel;
use super::instruction::{Instruction, Op, Slot, Special};

/// Follows values backwards from every other use, without regard to control flow.
pub fn mark_clock_reads(kernel: &mut Kernel) {
    let doomed = doomed(&kernel.code);
    let mut writers = vec![Vec::new(); kernel.registers];
    let mut pending: Vec<Slot> = Vec::new();
    for (pc, instruction) in kernel.code.iter().enumerate().filter(|(pc, _)| !doomed[*pc]) {
        match instruction.op {
            Op::Scalar(_) => instruction.targets.iter().for_each(|slot| writers[*slot as usize].push(instruction)),
            Op::Trap => {}
            Op::Branch(target) if doomed[target] || doomed[pc + 1] => {}
            _ => pending.extend(inputs(instruction)),
        }
    }

    let mut matters = vec![false; kernel.registers];
    while let Some(slot) = pending.pop() {
        if !std::mem::replace(&mut matters[slot as usize], true) {
            pending.extend(writers[slot as usize].iter().flat_map(|writer| inputs(writer)));
        }
    }

    for instruction in &mut kernel.code {
        if let Op::Special(Special::Clock { only_deadline, .. }) = &mut instruction.op {
            *only_deadline = !matters[instruction.targets[0] as usize];
        }
    }
}

/// For each instruction, and for the end of the code, whether every path from there ends in a trap.
fn doomed(code: &[Instruction]) -> Vec<bool> {
    let mut doomed = vec![false; code.len() + 1];
    loop {
        let mut changed = false;
        for (pc, instruction) in code.iter().enumerate().rev() {
            let if_executed = match instruction.op {
                Op::Trap => true,
                Op::Exit => false,
                Op::Branch(target) => doomed[target],
                _ => doomed[pc + 1],
            };
            let found = if_executed && (instruction.guard.is_none() || doomed[pc + 1]);
            changed |= std::mem::replace(&mut doomed[pc], found) != found;
        }
        if !changed {
            return doomed;
        }
    }
}

fn inputs(instruction: &Instruction) -> impl Iterator<Item = Slot> {
    instruction.sources.iter().chain(&instruction.guard).filter_map(|source| source.slot())
}
