//! Flattens operands: vectors, `a|b` pairs and bracketed addresses all become plain lists.

use super::Decoding;
use crate::ptx::instruction::{SINK, Slot, Source};
use crate::ptx::lexer::{Token, literal};
use crate::ptx::scope::{ScopeId, Scopes};

pub struct Reader<'s, 'a> {
    pub scopes: &'s mut Scopes<'a>,
    pub scope: ScopeId,
}

impl<'a> Reader<'_, 'a> {
    /// The targets, which make up the first operand if there are any, and the sources.
    pub fn operands(&mut self, tokens: &[Token<'a>], has_targets: bool) -> Decoding<(Vec<Slot>, Vec<Source>)> {
        let end_of_first = if tokens.first().is_some_and(|token| token.text == "{") { "}" } else { "," };
        let first_len = tokens.iter().position(|token| token.text == end_of_first).unwrap_or(tokens.len());
        let (targets, sources) = tokens.split_at(if has_targets { first_len } else { 0 });
        let targets = terms(targets).map(|term| match term {
            [name] => self.target(name.text),
            _ => Err(unreadable(term)),
        });
        let targets = targets.collect::<Decoding<_>>()?;
        Ok((targets, terms(sources).map(|term| self.source(term)).collect::<Decoding<_>>()?))
    }

    pub fn target(&mut self, name: &'a str) -> Decoding<Slot> {
        if name == "_" { Ok(SINK) } else { self.register(name) }
    }

    pub fn predicate(&mut self, name: &'a str, negated: bool) -> Decoding<Source> {
        self.register(name).map(|slot| if negated { Source::Not(slot) } else { Source::Register(slot, 0) })
    }

    fn register(&mut self, name: &'a str) -> Decoding<Slot> {
        self.scopes.value(self.scope, name).and_then(Source::slot).ok_or_else(|| format!("the register `{name}`"))
    }

    fn source(&mut self, term: &[Token<'a>]) -> Decoding<Source> {
        if let Some(value) = constant(term) {
            return Ok(Source::Constant(value));
        }
        let (name, offset) = match term {
            [not, name] if not.text == "!" => return self.predicate(name.text, true),
            [name] => (name, Some(0)),
            [name, plus, offset @ ..] if plus.text == "+" => (name, constant(offset)),
            _ => return Err(unreadable(term)),
        };
        match (self.scopes.value(self.scope, name.text), offset) {
            (Some(Source::Register(slot, _)), Some(offset)) => Ok(Source::Register(slot, offset as i64)),
            (Some(Source::Constant(base)), Some(offset)) => Ok(Source::Constant(base.wrapping_add(offset))),
            (Some(Source::Shared(base)), Some(offset)) => Ok(Source::Shared(base.wrapping_add(offset as u32))),
            _ => Err(unreadable(term)),
        }
    }
}

fn terms<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
    tokens.split(|token| matches!(token.text, "," | "|" | "{" | "}" | "[" | "]")).filter(|term| !term.is_empty())
}

fn constant(term: &[Token]) -> Option<u64> {
    match term {
        [name] if name.text == "WARP_SZ" => Some(32),
        [number] => literal(number.text),
        [minus, number] if minus.text == "-" => literal(number.text).map(u64::wrapping_neg),
        _ => None,
    }
}

fn unreadable(term: &[Token]) -> String {
    format!("the operand `{}`", term.iter().map(|token| token.text).collect::<String>())
}
