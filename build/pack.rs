//! Compresses what the binary embeds.

use std::fs;
use std::path::Path;

use crate::Result;

/// Higher levels take several times as long, and save under a tenth.
const LEVEL: i32 = 9;

/// A Rust expression for a `Blob` of `file`. The packed copy lies beside the file, whose path must name its content.
pub fn blob(file: &Path) -> Result<String> {
    let packed = file.with_added_extension("zst");
    if !packed.exists() {
        // Written aside and renamed, so that a concurrent or interrupted build never sees half of it.
        let staging = packed.with_added_extension(std::process::id().to_string());
        fs::write(&staging, zstd::bulk::compress(&fs::read(file)?, LEVEL)?)?;
        fs::rename(staging, &packed)?;
    }
    Ok(format!("Blob::Packed(include_bytes!({packed:?}))"))
}
