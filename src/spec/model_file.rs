//! Reads the routed expert's shape from a Hugging Face `config.json`, whose keys differ by model family.

use std::path::Path;

use serde_json::Value;

use super::input::{InputError, read_text};
use super::model::Model;

// In each list, the first key that is present wins.
const EXPERTS: &[&str] = &["n_routed_experts", "num_experts", "num_local_experts"];
const TOP_K: &[&str] = &["num_experts_per_tok", "num_experts_per_token", "top_k_experts"];
const HIDDEN: &[&str] = &["routed_expert_hidden_size", "moe_latent_size", "hidden_size"];
const INTERMEDIATE: &[&str] = &["moe_intermediate_size", "intermediate_size"];
const ACTIVATION: &[&str] = &["mlp_hidden_act", "hidden_act"];

const LARGEST_SIZE: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<Model, InputError> {
    parse(&read_text(path)?).map_err(|error| error.within(path.display()))
}

fn parse(text: &str) -> Result<Model, InputError> {
    // JSON5, because Python writes a bare `Infinity`.
    let root: Value = json5::from_str(text).map_err(|error| InputError(format!("not valid JSON: {error}")))?;
    let config = root.get("text_config").filter(|nested| nested.is_object()).unwrap_or(&root);
    let is_ungated = first_of(config, ACTIVATION).is_some_and(|(_, activation)| activation == "relu2");
    let model = Model {
        name: root["model_type"].as_str().unwrap_or("custom").replace(char::is_control, ""),
        experts: size(config, "expert count (a dense model has none, and no r*)", EXPERTS)?,
        top_k: size(config, "count of experts per token", TOP_K)?,
        hidden: size(config, "hidden size", HIDDEN)?,
        intermediate: size(config, "expert intermediate size", INTERMEDIATE)?,
        matrices: if is_ungated { 2 } else { 3 },
    };
    if model.top_k > model.experts {
        return Err(InputError(format!("a token cannot visit {} of {} experts", model.top_k, model.experts)));
    }
    Ok(model)
}

fn first_of<'a>(config: &'a Value, keys: &[&'a str]) -> Option<(&'a str, &'a Value)> {
    keys.iter().map(|&key| (key, &config[key])).find(|(_, value)| !value.is_null())
}

fn size(config: &Value, what: &str, keys: &[&str]) -> Result<u32, InputError> {
    let (key, value) =
        first_of(config, keys).ok_or_else(|| InputError(format!("no {what}; looked for {}", keys.join(", "))))?;
    let size = value.as_f64().filter(|size| size.fract() == 0.0 && (1.0..=LARGEST_SIZE as f64).contains(size));
    size.map(|size| size as u32)
        .ok_or_else(|| InputError(format!("`{key}` is {value}; it must be a whole number from 1 to {LARGEST_SIZE}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_nested_latent_ungated_expert() {
        let model = parse(
            r#"{"model_type": "x", "text_config": {"num_experts": 64, "top_k_experts": 4, "hidden_size": 4096,
                "moe_latent_size": 1024, "intermediate_size": 9, "moe_intermediate_size": 704,
                "mlp_hidden_act": "relu2", "limit": [0.0, Infinity]}}"#,
        );
        assert_eq!(model.unwrap().to_string(), "x: 64 experts, top 4, hidden 1024, intermediate 704, no gate");
    }

    #[test]
    fn a_dense_model_is_told_the_keys() {
        let error = parse(r#"{"hidden_size": 4096, "intermediate_size": 12288}"#).unwrap_err().to_string();
        assert!(error.contains("dense") && error.contains("num_local_experts"), "{error}");
    }

    #[test]
    fn a_bad_size_names_its_key() {
        for bad in ["0", "-8", "2.5", "\"8\"", "1e12"] {
            let error = parse(&format!(r#"{{"num_experts": {bad}}}"#)).unwrap_err().to_string();
            assert!(error.starts_with("`num_experts` is"), "{error}");
        }
    }
}
