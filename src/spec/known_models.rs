//! Finds a model by its name or its path.

use std::path::Path;

use super::input::InputError;
use super::model::{DEFAULT_MODEL, Model};
use super::model_file;
use super::precision::Precision;

/// Routed experts, experts per token, hidden size, intermediate size, shared experts, MoE layers, dense layers,
/// expert groups and groups per token, and the precision, from each publisher's `config.json`.
const BUILT_IN: [(&str, [u32; 9], Precision); 10] = [
    (DEFAULT_MODEL, [384, 6, 5120, 2304, 1, 40, 0, 1, 1], Precision::Fp4Fp8),
    ("deepseek-v4-pro", [384, 6, 7168, 3072, 1, 61, 0, 1, 1], Precision::Fp4Fp8),
    ("deepseek-v4-flash", [256, 6, 4096, 2048, 1, 43, 0, 1, 1], Precision::Fp4Fp8),
    ("deepseek-v3", [256, 8, 7168, 2048, 1, 58, 3, 8, 4], Precision::Fp8),
    ("qwen3-235b", [128, 8, 4096, 1536, 0, 94, 0, 1, 1], Precision::Bf16),
    ("kimi-k2", [384, 8, 7168, 2048, 1, 60, 1, 1, 1], Precision::Fp8),
    ("kimi-k2.5", [384, 8, 7168, 2048, 1, 60, 1, 1, 1], Precision::Int4Bf16),
    ("glm-5", [256, 8, 6144, 2048, 1, 75, 3, 1, 1], Precision::Fp8),
    ("gpt-oss-120b", [128, 4, 2880, 2880, 0, 36, 0, 1, 1], Precision::Fp4Bf16),
    ("mixtral-8x7b", [8, 2, 4096, 14336, 0, 32, 0, 1, 1], Precision::Bf16),
];

impl Model {
    /// A built-in model by name, or a Hugging Face `config.json` by its path or its folder's.
    pub fn find(name_or_path: &str) -> Result<Self, InputError> {
        let path = Path::new(name_or_path);
        match Self::built_in(name_or_path) {
            Some(model) => Ok(model),
            None if path.is_dir() => {
                let files = ["config.json", "params.json"].map(|name| path.join(name));
                model_file::read(files.iter().find(|file| file.exists()).unwrap_or(&files[0]))
            }
            None if path.exists() || name_or_path.ends_with(".json") => model_file::read(path),
            None => {
                let names = BUILT_IN.map(|model| model.0).into_iter().chain(["the path of a config.json"]);
                Err(InputError::unknown("model", name_or_path, names))
            }
        }
    }

    pub(crate) fn built_in(name: &str) -> Option<Self> {
        let (name, sizes, precision) = BUILT_IN.into_iter().find(|model| model.0.eq_ignore_ascii_case(name.trim()))?;
        let [experts, top_k, hidden, intermediate, shared, layers, dense, groups, visited] = sizes;
        Some(Self {
            shared_experts: shared.into(),
            moe_layers: Some(layers),
            layers: Some(layers + dense),
            expert_groups: Some(groups).filter(|&groups| groups > 1),
            groups_per_token: Some(visited).filter(|&visited| visited < groups),
            precision: Some(precision),
            ..Self::new(name, experts, top_k, hidden, intermediate)
        })
    }

    /// The one that is planned for where none is named.
    pub(crate) fn usual() -> Self {
        Self::built_in(DEFAULT_MODEL).expect("the default model is built in")
    }
}
