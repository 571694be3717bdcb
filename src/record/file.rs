//! The one way in which a whole file is written.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::Serialize;

use super::{StoreError, io_error};

/// Makes the folder, writes beside the target, waits for the disk and renames. So no reader sees half a file, and a
/// power cut leaves the old one or the new.
pub fn write_file(path: &Path, text: &str) -> Result<(), StoreError> {
    let write = || -> io::Result<()> {
        // A device or a pipe, such as /dev/stdout, cannot be replaced.
        if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
            return fs::write(path, text);
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        // This makes the new name outlast a power cut. Not every file system can do it.
        _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    write().map_err(io_error(path))
}

pub fn write_json(path: &Path, record: &impl Serialize) -> Result<(), StoreError> {
    let json = serde_json::to_string_pretty(record).map_err(|cause| io_error(path)(cause.into()))?;
    write_file(path, &(json + "\n"))
}
