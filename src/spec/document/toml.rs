//! TOML to a tree.

use serde_json::{Map, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{field_in, given_twice, item_in, key_name, number};
use crate::spec::input::{InputError, excerpt, is_comma_decimal};

pub fn parse(text: &str) -> Result<Value, InputError> {
    let root = root(text).map_err(|error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let written = excerpt(text.split('\n').nth(line - 1).unwrap_or_default().trim());
        InputError(format!("line {line}: `{written}` is not valid TOML: {}", error.message().trim_end()))
    })?;
    tree(&root, "").map_err(|(offset, cause)| InputError(format!("line {}: {cause}", line_at(text, offset))))
}

pub fn find_line(text: &str, field: &str) -> Option<usize> {
    find(&root(text).ok()?, "", field).map(|offset| line_at(text, offset))
}

/// `key = 0,5` is no TOML and has one meaning. In a list, commas only ever separate.
pub fn with_decimal_points(text: &str) -> Result<String, InputError> {
    let repair = |(line, number): (&str, usize)| {
        let code = line.split('#').next().unwrap_or_default();
        let Some((key, value)) = code.split_once('=').map(|(key, value)| (key.trim(), value.trim())) else {
            return Ok(line.to_owned());
        };
        if is_comma_decimal(value) {
            Ok(format!("{key} = {}", value.replace(',', ".")))
        } else if value.contains(',') && value.chars().all(|c| c.is_ascii_digit() || ", .".contains(c)) {
            Err(InputError(format!(
                "line {number}: `{}` is `{}`, where a comma may mark decimals, thousands or a list; \
                 write a decimal point, no thousands separator, and a list in brackets",
                excerpt(key),
                excerpt(value)
            )))
        } else {
            Ok(line.to_owned())
        }
    };
    Ok(text.split('\n').zip(1..).map(repair).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn root(text: &str) -> Result<Spanned<DeValue<'_>>, toml::de::Error> {
    DeTable::parse(text).map(|table| Spanned::new(table.span(), DeValue::Table(table.into_inner())))
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Fails with an offset and a cause.
fn tree(value: &Spanned<DeValue>, field: &str) -> Result<Value, (usize, String)> {
    let too_large = || (value.span().start, format!("`{}` is too large to be a number", excerpt(field)));
    Ok(match value.get_ref() {
        DeValue::String(text) => text.trim().into(),
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Datetime(moment) => moment.to_string().into(),
        DeValue::Float(float) => number(float.as_str().parse().map_err(|_| too_large())?),
        DeValue::Integer(integer) => {
            let whole = i128::from_str_radix(integer.as_str(), integer.radix()).map_err(|_| too_large())?;
            u64::try_from(whole).map_or_else(|_| number(whole as f64), Value::from)
        }
        DeValue::Array(items) => items
            .iter()
            .enumerate()
            .map(|(index, item)| tree(item, &item_in(field, index)))
            .collect::<Result<_, _>>()?,
        DeValue::Table(table) => {
            let mut fields = Map::new();
            for (key, inner) in table {
                let name = key_name(key.get_ref());
                let field = field_in(field, &name);
                let inner = tree(inner, &field)?;
                if fields.get(&name).is_some_and(|earlier| *earlier != inner) {
                    return Err((key.span().start, given_twice(&field)));
                }
                fields.insert(name, inner);
            }
            fields.into()
        }
    })
}

fn find(value: &Spanned<DeValue>, here: &str, wanted: &str) -> Option<usize> {
    match value.get_ref() {
        _ if here == wanted => Some(value.span().start),
        _ if !wanted.starts_with(here) => None,
        DeValue::Array(items) => items.iter().zip(0..).find_map(|(item, i)| find(item, &item_in(here, i), wanted)),
        DeValue::Table(table) => {
            table.iter().find_map(|(key, inner)| find(inner, &field_in(here, &key_name(key.get_ref())), wanted))
        }
        _ => None,
    }
}
