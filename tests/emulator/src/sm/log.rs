//! The launch log: one line of JSON for each launch that is interpreted, with the modes and the bytes that it used.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::io::Write;
use std::path::Path;

use serde::Serialize;

use super::Launch;
use crate::error::{Result, error};
use crate::tensor_map::{ALIGNMENT, TensorMap};

#[derive(Debug, Serialize)]
pub struct LogLine {
    entry: String,
    /// Matrix operations as issued, padding included.
    pub(super) flops: u64,
    pub(super) modes: BTreeSet<String>,
    tensor_maps: Vec<MapUse>,
}

#[derive(Debug, Serialize)]
struct MapUse {
    /// Where the map lies in the parameter buffer.
    #[serde(skip)]
    offset: usize,
    parameter: usize,
    element_bits: u64,
    sizes: Vec<u64>,
    size_bytes: u64,
    loaded_bytes: u64,
    stored_bytes: u64,
}

impl LogLine {
    pub fn new(launch: &Launch) -> Self {
        let mut tensor_maps = Vec::new();
        for (parameter, place) in launch.kernel.parameters.iter().enumerate() {
            // A parameter may be a structure that holds several maps.
            for offset in (place.start.next_multiple_of(ALIGNMENT)..place.end).step_by(ALIGNMENT) {
                let encoded = launch.parameters[offset..place.end].first_chunk();
                if let Some(Ok(map)) = encoded.map(TensorMap::decode) {
                    tensor_maps.push(MapUse {
                        offset,
                        parameter,
                        element_bits: map.element_bits,
                        sizes: map.sizes[..map.rank].into(),
                        size_bytes: map.sizes.into_iter().fold(map.element_bits, u64::saturating_mul) / 8,
                        loaded_bytes: 0,
                        stored_bytes: 0,
                    });
                }
            }
        }
        Self { entry: launch.kernel.name.clone(), flops: 0, modes: BTreeSet::new(), tensor_maps }
    }

    /// Counts a copy through the map at this offset of the parameters.
    pub(super) fn count_copy(&mut self, offset: usize, bytes: u64, write: bool) {
        if let Some(map) = self.tensor_maps.iter_mut().find(|map| map.offset == offset) {
            *(if write { &mut map.stored_bytes } else { &mut map.loaded_bytes }) += bytes;
        }
    }

    /// Writes the line in one piece, since other processes may be appending too.
    pub fn append_to(&self, path: &Path) -> Result<()> {
        let line = serde_json::to_string(self).expect("it holds only text and integers") + "\n";
        let file = OpenOptions::new().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(line.as_bytes()))
            .map_err(|cause| error!(Unknown, "cannot append to the log {}: {cause}", path.display()))
    }
}

/// The `.cta_group` of a mode.
pub fn cta_group(pair: bool) -> &'static str {
    if pair { "cta_group::2" } else { "cta_group::1" }
}
