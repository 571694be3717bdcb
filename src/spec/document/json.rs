//! JSON to a tree. The parser bounds neither depth nor size, and would keep the last of two equal keys.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, de};
use serde_json::{Map, Value};

use super::{field_in, given_twice, item_in, key_name, number};
use crate::spec::input::InputError;
use crate::spec::limits::{DEEPEST_JSON, MOST_JSON_VALUES};

pub fn parse(text: &str) -> Result<Value, InputError> {
    json5::from_str(text).map(|Root(root)| root).map_err(|error| {
        let hint = if error.code().is_none() { "" } else { hint(text, error.position()) };
        InputError(format!("not valid JSON: {error}{hint}"))
    })
}

fn hint(text: &str, position: Option<json5::Position>) -> &'static str {
    let Some(line) = position.and_then(|position| text.lines().nth(position.line)) else {
        return "; the file may be empty or cut short";
    };
    if line.as_bytes().windows(3).any(|w| w[0].is_ascii_digit() && w[1] == b',' && w[2].is_ascii_digit()) {
        "; write numbers with a decimal point and no thousands separator"
    } else {
        "; look there for a missing comma, quote or bracket"
    }
}

/// The parser tells its position only in an error, so the search ends in one.
pub fn find_line(text: &str, field: &str) -> Option<usize> {
    let search = Search { wanted: field, here: String::new() };
    let error = search.deserialize(&mut json5::Deserializer::from_str(text)).err()?;
    error.position().map(|position| position.line + 1)
}

struct Root(Value);

impl<'de> Deserialize<'de> for Root {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        Tree { depth: 0, values: &mut 0 }.deserialize(parser).map(Self)
    }
}

struct Tree<'a> {
    depth: usize,
    /// In the whole document so far.
    values: &'a mut usize,
}

impl Tree<'_> {
    fn branch(&mut self) -> Tree<'_> {
        Tree { depth: self.depth + 1, values: self.values }
    }
}

impl<'de> DeserializeSeed<'de> for Tree<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        *self.values += 1;
        if self.depth > DEEPEST_JSON {
            Err(D::Error::custom(format!("it is nested over {DEEPEST_JSON} deep")))
        } else if *self.values > MOST_JSON_VALUES {
            Err(D::Error::custom(format!("it has over {MOST_JSON_VALUES} values")))
        } else {
            parser.deserialize_any(self)
        }
    }
}

macro_rules! leaves {
    ($($method:ident($kind:ty) => $convert:expr,)*) => {$(
        fn $method<E>(self, leaf: $kind) -> Result<Value, E> {
            Ok($convert(leaf))
        }
    )*};
}

impl<'de> Visitor<'de> for Tree<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    leaves! {
        visit_bool(bool) => Value::from,
        visit_str(&str) => Value::from,
        visit_i64(i64) => Value::from,
        visit_u64(u64) => Value::from,
        visit_i128(i128) => |whole| number(whole as f64),
        visit_u128(u128) => |whole| number(whole as f64),
        visit_f64(f64) => number,
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(self.branch())? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut object: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = object.next_key::<String>()?.as_deref().map(key_name) {
            let value = object.next_value_seed(self.branch())?;
            if fields.get(&key).is_some_and(|earlier| *earlier != value) {
                return Err(A::Error::custom(given_twice(&key) + " from the object"));
            }
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}

/// Goes down to the wanted field and fails there.
struct Search<'a> {
    wanted: &'a str,
    here: String,
}

/// Fails on any value, as a visitor does by default.
struct Found;

impl Visitor<'_> for Found {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("nothing")
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        match self.wanted.strip_prefix(&self.here) {
            Some("") => parser.deserialize_any(Found),
            Some(rest) if self.here.is_empty() || rest.starts_with(['.', '[']) => parser.deserialize_any(self),
            _ => de::IgnoredAny::deserialize(parser).map(drop),
        }
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let mut index = 0;
        while list.next_element_seed(Search { here: item_in(&self.here, index), ..self })?.is_some() {
            index += 1;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            object.next_value_seed(Search { here: field_in(&self.here, &key_name(&key)), ..self })?;
        }
        Ok(())
    }
}
