//! Edits that turn a kernel into the one whose author made a mistake.

use super::Kernel;
use super::instruction::{MbarrierOp, MemoryOp, Op, ScalarOp, Source};
use crate::config::{Config, Fault, KernelFault};
use crate::error::{Result, error};

impl Kernel {
    pub fn plant_faults(&mut self, config: &Config) -> Result<()> {
        // Found before any edit, so that one skipped wait does not renumber the others.
        let is_wait = |index: &usize| matches!(self.code[*index].op, Op::Mbarrier(MbarrierOp::TestParity));
        let waits: Vec<_> = (0..self.code.len()).filter(is_wait).collect();
        for fault in &config.faults {
            match fault {
                Fault::MissingFence => self.strip_fences(),
                Fault::Kernel(KernelFault::ShortCount, text) if self.name.contains(text) => self.halve_byte_counts(),
                Fault::Kernel(KernelFault::SkipWait(site), text) if self.name.contains(text) => {
                    self.skip_wait(&waits, *site)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Leaves out every fence and every release.
    fn strip_fences(&mut self) {
        for instruction in &mut self.code {
            match &mut instruction.op {
                Op::Fence(_) => instruction.op = Op::Hint,
                Op::Memory(MemoryOp::Store { semantics, .. } | MemoryOp::Atomic { semantics, .. }) => {
                    semantics.release = false;
                }
                _ => {}
            }
        }
    }

    fn halve_byte_counts(&mut self) {
        for instruction in &mut self.code {
            if let Op::Mbarrier(MbarrierOp::ExpectBytes { halved, .. }) = &mut instruction.op {
                *halved = true;
            }
        }
    }

    fn skip_wait(&mut self, waits: &[usize], site: usize) -> Result<()> {
        let (name, sites) = (&self.name, waits.len());
        let missing = || error!(InvalidValue, "skip-wait: there is no wait site {site}; {name} has {sites}");
        let wait = &mut self.code[*waits.get(site).ok_or_else(missing)?];
        (wait.op, wait.sources) = (Op::Scalar(ScalarOp::Move), [Source::Constant(1)].into());
        Ok(())
    }
}
