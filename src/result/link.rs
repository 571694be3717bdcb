//! One operation's timings between GPUs at one group size, with their fit.

use crate::record::link::Link;
use crate::record::source::Source;
use crate::spec::traffic::Copies;
use crate::spec::units::Micros;

pub struct FittedLink {
    pub link: Link,
    pub source: Source,
    /// How often a token was sent, where the source says.
    pub copies: Option<Copies>,
    /// The bytes that leave one GPU, and the time.
    pub transfers: Vec<(f64, Micros)>,
    /// The same for each round, where the source has rounds.
    pub rounds: Vec<Vec<(f64, Micros)>>,
}

impl FittedLink {
    /// The kernel and the operation, and what was sent where the source says.
    pub fn name(&self) -> String {
        let name = format!("{} {}", self.link.kernel, self.link.op);
        Vec::from_iter([name].into_iter().chain(self.link.payload.descriptions())).join(", ")
    }
}
