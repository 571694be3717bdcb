//! What the names in one kernel stand for. Inline assembly declares the same labels and registers in many scopes.

use std::collections::HashMap;

use super::instruction::{SINK, Slot, Source};

pub type ScopeId = usize;
pub const OUTERMOST: ScopeId = 0;

#[derive(Clone, Copy, Debug)]
pub enum Symbol {
    Register,
    /// `%r<8>` declares `%r0` to `%r7`.
    Registers(u64),
    Label(usize),
    /// The address of a parameter, or of a shared or local variable.
    Address(Source),
}

pub struct Scopes<'a> {
    parents: Vec<Option<ScopeId>>,
    symbols: HashMap<(ScopeId, &'a str), Symbol>,
    /// Numbered at first use, so that code which runs together touches neighbouring memory.
    slots: HashMap<(ScopeId, &'a str), Slot>,
}

impl<'a> Scopes<'a> {
    pub fn new() -> Self {
        Self { parents: vec![None], symbols: HashMap::new(), slots: HashMap::from([((OUTERMOST, "_"), SINK)]) }
    }

    pub fn open(&mut self, parent: ScopeId) -> ScopeId {
        self.parents.push(Some(parent));
        self.parents.len() - 1
    }

    pub fn parent(&self, scope: ScopeId) -> Option<ScopeId> {
        self.parents[scope]
    }

    pub fn declare(&mut self, scope: ScopeId, name: &'a str, symbol: Symbol) {
        self.symbols.insert((scope, name), symbol);
    }

    pub fn register_count(&self) -> usize {
        self.slots.len()
    }

    pub fn label(&self, scope: ScopeId, name: &str) -> Option<usize> {
        match self.find(scope, name)? {
            (_, Symbol::Label(target)) => Some(target),
            _ => None,
        }
    }

    /// The register or the address that `name` stands for.
    pub fn value(&mut self, scope: ScopeId, name: &'a str) -> Option<Source> {
        match self.find(scope, name)? {
            (owner, Symbol::Register) => {
                let next = self.slots.len() as Slot;
                Some(Source::Register(*self.slots.entry((owner, name)).or_insert(next), 0))
            }
            (_, Symbol::Address(address)) => Some(address),
            (_, Symbol::Label(_) | Symbol::Registers(_)) => None,
        }
    }

    fn find(&self, scope: ScopeId, name: &str) -> Option<(ScopeId, Symbol)> {
        let (stem, number) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        std::iter::successors(Some(scope), |scope| self.parent(*scope)).find_map(|scope| {
            match (self.symbols.get(&(scope, stem)), number.parse::<u64>()) {
                (Some(Symbol::Registers(count)), Ok(number)) if number < *count => Some((scope, Symbol::Register)),
                _ => self.symbols.get(&(scope, name)).map(|symbol| (scope, *symbol)),
            }
        })
    }
}
