//! What a run was of, in results and journals alike.

use num_integer::lcm;
use serde_json::{Value, json};

use super::{entries, set, set_if_absent};
use crate::spec::catalogue::Catalogue;
use crate::spec::model::Model;

/// A card has up to this many times the bytes that it is sold with, which are GiB.
const GIB_OVER_GB: f64 = 1.08;

/// One of the present layout is left as it is.
pub fn migrate(setup: &mut Value) {
    // Before there were methods, kernels shared one padded shape unless this key said otherwise.
    if setup["method"].is_null() && setup["pads_each_kernel"] != true {
        let mut common = |side: &str| {
            let multiples = entries(setup, "kernels").filter_map(|kernel| kernel["shape_multiple"][side].as_u64());
            multiples.fold(1, |common, next| lcm(common, next.min(1 << 23)).min(1 << 23))
        };
        let multiple = json!({ "n": common("n"), "k": common("k") });
        entries(setup, "kernels").for_each(|kernel| set(kernel, "shape_multiple", multiple.clone()));
    }
    set_if_absent(setup, "method", 1);
    for kernel in entries(setup, "kernels") {
        let role = match kernel["name"].as_str() {
            Some("deepgemm") => "reference",
            Some("native" | "simd") => "native",
            _ => "baseline",
        };
        set_if_absent(kernel, "role", role);
    }
    migrate_subject(setup);
}

/// The `datasheet` and the `model` of a run, a curve or a profile get the facts that the catalogue has gained.
pub fn migrate_subject(subject: &mut Value) {
    let listed = subject["datasheet"]["name"].as_str().and_then(Catalogue::built_in);
    if let Some((listed, sheet)) = listed.zip(subject.get_mut("datasheet"))
        && sheet.get("nic_gbps").is_none()
    {
        set(sheet, "nic_gbps", listed.nic_gbps);
        if sheet["memory_gb"].as_f64().is_some_and(|gb| (1.0..=GIB_OVER_GB).contains(&(listed.memory_gb / gb))) {
            set(sheet, "memory_gb", listed.memory_gb);
        }
    }
    let visited = subject["model"]["name"].as_str().and_then(Model::built_in).and_then(|model| model.groups_per_token);
    if let Some((visited, model)) = visited.zip(subject.get_mut("model")) {
        set_if_absent(model, "groups_per_token", visited);
    }
}
