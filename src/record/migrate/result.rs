//! Results of schema 1. Their fits are dropped, and made again from the points by the present rules.

use serde_json::{Value, json};

use super::setup::{self, migrate_subject};
use super::{entries, set, set_if_absent};
use crate::record::caveat::{Caveat, CaveatKind};
use crate::record::result::RESULT_SCHEMA;

const ONLY_SHARDS: &str = "A curve has only tensor-parallel shards; each counts as a fraction of an expert.";
/// A part of each kind of warning that an import could have, but for those about its rows.
const KINDS: [(&str, CaveatKind); 7] = [
    ("These timings are emulated", CaveatKind::Emulated),
    ("The table names no ", CaveatKind::Assumed),
    ("as --precision says", CaveatKind::Assumed),
    ("The table counts nodes", CaveatKind::Assumed),
    ("does not name its test", CaveatKind::Assumed),
    ("is not in the catalogue", CaveatKind::UnlistedGpu),
    ("its peaks are taken from", CaveatKind::UnlistedGpu),
];

pub fn migrate(root: &mut Value) {
    let warnings = root["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let is_import = root["origin"] == "imported";
    let caveats = Vec::from_iter(warnings.map(|text| caveat(text, is_import)));
    if is_import {
        migrate_tables(root, caveats.contains(&Caveat::only_shards()));
    } else {
        migrate_run(root);
    }
    set(root, "schema", RESULT_SCHEMA);
    set(root, "caveats", json!(caveats));
    set(root, "probe_ceilings", json!({}));
    ["fits", "links", "groups", "slowdowns"].into_iter().for_each(|key| set(root, key, json!([])));
}

fn caveat(text: &str, is_import: bool) -> Caveat {
    let known = KINDS.into_iter().find(|(part, _)| text.contains(part)).map(|(_, kind)| kind);
    match text {
        ONLY_SHARDS => Caveat::only_shards(),
        _ if is_import => Caveat::new(known.unwrap_or(CaveatKind::Rows), text),
        _ => Caveat::new(CaveatKind::Measuring, text),
    }
}

fn migrate_run(root: &mut Value) {
    setup::migrate(root);
    let exchanges = root.get_mut("communication").into_iter().flat_map(|found| entries(found, "points"));
    for point in exchanges {
        // The first release kept only each round's time.
        let round = |time| {
            json!({ "at_s": 0, "time_us": time, "samples": 0, "throttled_samples": 0, "launches_per_sample": 0,
                "throttle_reasons": [] })
        };
        let rounds = Vec::from_iter(point["rounds_us"].as_array().into_iter().flatten().cloned().map(round));
        if point["rounds"].as_array().is_none_or(Vec::is_empty) {
            set(point, "rounds", rounds);
        }
    }
}

fn migrate_tables(root: &mut Value, has_shards: bool) {
    let has_one_curve = entries(root, "curves").count() == 1;
    for curve in entries(root, "curves") {
        migrate_subject(curve);
        set(curve, "only_shards", has_shards && has_one_curve);
        // Only NVIDIA's tables have these scopes or dense GEMMs, and their `fp8` has one scale for each tensor.
        let is_layer = ["layer", "dispatched", "fused"].iter().any(|&scope| curve["scope"] == scope);
        if curve["dtype"] == "fp8" && (is_layer || curve["model"]["matrices"] == 1) {
            set(curve, "precision", "fp8-tensor");
        }
    }
    for link in entries(root, "transfers") {
        let plain = link["op"].as_str().and_then(|op| op.strip_prefix("alltoall_")).map(str::to_owned);
        plain.into_iter().for_each(|op| set(link, "op", op));
    }
    set_if_absent(root, "unfitted", json!({}));
}
