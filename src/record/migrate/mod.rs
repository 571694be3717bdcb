//! Turns what older releases stored into the present layouts, once, as it is read. Nothing else knows the old ones.

pub mod journal;
pub mod profile;
pub mod result;
pub mod setup;

use serde_json::Value;

/// The entries of the list under `key`. None if there is no such list, which the reader then reports.
fn entries<'a>(parent: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    parent.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().filter(|entry| entry.is_object())
}

fn set(parent: &mut Value, key: &str, value: impl Into<Value>) {
    if let Some(fields) = parent.as_object_mut() {
        fields.insert(key.into(), value.into());
    }
}

fn set_if_absent(parent: &mut Value, key: &str, value: impl Into<Value>) {
    if parent[key].is_null() {
        set(parent, key, value);
    }
}
