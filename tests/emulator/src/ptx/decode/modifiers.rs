//! The dotted words after an opcode. Decoding takes them away; one that is left over is an error.

use super::Decoding;
use crate::ptx::instruction::{Scope, Semantics, Space, Type};

pub struct Modifiers<'a>(Vec<&'a str>);

impl<'a> Modifiers<'a> {
    /// Splits `ld.global.u32` into `ld` and the rest.
    pub fn split(spelling: &'a str) -> (&'a str, Self) {
        let mut words = spelling.split('.');
        (words.next().unwrap_or_default(), Self(words.collect()))
    }

    /// Takes the first modifier that `read` understands.
    pub fn take_with<T>(&mut self, read: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, value) = self.0.iter().enumerate().find_map(|(index, word)| Some((index, read(word)?)))?;
        self.0.remove(index);
        Some(value)
    }

    pub fn take(&mut self, word: &str) -> bool {
        self.take_any(&[word])
    }

    pub fn take_any(&mut self, words: &[&str]) -> bool {
        self.take_with(|word| words.contains(&word).then_some(())).is_some()
    }

    pub fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take_with(|word| choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value))
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[(&str, T)]) -> Decoding<T> {
        self.choose(choices).ok_or_else(unknown_variant)
    }

    pub fn require(&mut self, words: &[&str]) -> Decoding<()> {
        words
            .iter()
            .try_for_each(|word| if self.take(word) { Ok(()) } else { Err(format!("the form without `.{word}`")) })
    }

    /// Takes the leading modifier, which names the operation in families such as `mbarrier`.
    pub fn leading(&mut self) -> &'a str {
        if self.0.is_empty() { "" } else { self.0.remove(0) }
    }

    pub fn ty(&mut self) -> Decoding<Type> {
        self.take_with(Type::named).ok_or_else(|| "this type".into())
    }

    pub fn space(&mut self) -> Space {
        let space = self.take_with(|word| match word {
            "global" => Some(Space::Global),
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" => Some(Space::Param),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    pub fn shared_space(&mut self) -> Decoding<()> {
        if self.space() == Space::Shared { Ok(()) } else { Err("an address outside `.shared`".into()) }
    }

    /// Takes the memory order and its scope. What is left out is as in `default`.
    pub fn semantics(&mut self, default: Semantics) -> Semantics {
        const SCOPES: [(&str, Scope); 4] =
            [("cta", Scope::Cluster), ("cluster", Scope::Cluster), ("gpu", Scope::Gpu), ("sys", Scope::System)];
        const ORDERS: [(&str, (bool, bool)); 5] = [
            ("relaxed", (false, false)),
            ("acquire", (true, false)),
            ("release", (false, true)),
            ("acq_rel", (true, true)),
            ("sc", (true, true)),
        ];
        if self.take("volatile") {
            return Semantics::relaxed(Scope::System);
        }
        let (acquire, release) = self.choose(&ORDERS).unwrap_or((default.acquire, default.release));
        Semantics { scope: self.choose(&SCOPES).unwrap_or(default.scope), acquire, release }
    }

    pub fn finish(self) -> Decoding<()> {
        self.0.first().map_or(Ok(()), |word| Err(format!("the modifier `.{word}`")))
    }
}

pub fn unknown_variant() -> String {
    "this variant".into()
}
