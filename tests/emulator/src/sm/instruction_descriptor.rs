//! The instruction descriptor of `tcgen05.mma`: CUTLASS's `InstrDescriptor` and `InstrDescriptorBlockScaled`.

use crate::error::{Result, ensure, unsupported};
use crate::ptx::instruction::{Element, MmaKind};

const FORMATS: u32 = 0b11_1111 << 7;
const SHAPE: u32 = 0b11_1111 << 17 | 0b1_1111 << 24;
const SCALE_BYTES: u32 = 0b11 << 4 | 0b11 << 29;
const F32_RESULT: u32 = 1 << 4;
const UE8M0_SCALES: u32 = 1 << 23;

#[derive(Clone, Copy)]
pub struct InstructionDescriptor {
    kind: MmaKind,
    bits: u32,
}

impl InstructionDescriptor {
    /// Refuses sparsity, negation, MN-major operands, another K, other results and scales, and the reserved bits.
    pub fn new(kind: MmaKind, bits: u32) -> Result<Self> {
        let (free, fixed) = match kind {
            MmaKind::F16 => (FORMATS | SHAPE, F32_RESULT),
            MmaKind::Mxf8f6f4 | MmaKind::Mxf4 => (FORMATS | SHAPE | SCALE_BYTES, UE8M0_SCALES),
        };
        ensure!(bits & !free == fixed, unsupported!("the instruction descriptor {bits:#010x}"));
        Ok(Self { kind, bits })
    }

    fn field(self, shift: u32, width: u32) -> usize {
        (self.bits >> shift & ((1 << width) - 1)) as usize
    }

    /// M and N.
    pub fn shape(self) -> (usize, usize) {
        (self.field(24, 5) * 16, self.field(17, 6) * 8)
    }

    /// The byte of a cell at which the scale factors of A start, and those of B.
    pub fn scale_bytes(self) -> Result<(usize, usize)> {
        let (a, b) = (self.field(29, 2), self.field(4, 2));
        let aligned = self.kind != MmaKind::Mxf4 || (a | b).is_multiple_of(2);
        ensure!(aligned, IllegalInstruction, "a pair of scale factors must start at byte 0 or 2");
        Ok((a, b))
    }

    pub fn elements(self) -> Result<(Element, Element)> {
        let element = |shift| match (self.kind, self.field(shift, 3)) {
            (MmaKind::F16, 1) => Ok(Element::Bf16),
            (MmaKind::Mxf8f6f4, 0) => Ok(Element::E4m3),
            (MmaKind::Mxf8f6f4, 1) => Ok(Element::E5m2),
            (MmaKind::Mxf8f6f4, 5) => Ok(Element::E2m1Padded),
            (MmaKind::Mxf4, 1) => Ok(Element::E2m1),
            (_, other) => Err(unsupported!("the operand format {other}")),
        };
        Ok((element(7)?, element(10)?))
    }
}
