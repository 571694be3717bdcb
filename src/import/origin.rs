//! What lets somebody else find a table again: its hash, and the Python package that installed it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::record::tables::PackagedFile;

/// `None` for a pipe, which can be read only once.
pub fn sha256(path: &Path) -> Option<String> {
    let (mut file, mut hash, mut buffer) =
        (File::open(path.is_file().then_some(path)?).ok()?, Sha256::new(), vec![0; 1 << 16]);
    loop {
        match file.read(&mut buffer) {
            Ok(0) => return Some(hex::encode(hash.finalize())),
            Ok(count) => hash.update(&buffer[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => return None,
        }
    }
}

/// pip puts `NAME-VERSION.dist-info/RECORD` beside a package, and lists each of its files there.
pub fn package(path: &Path) -> Option<PackagedFile> {
    let path = path.canonicalize().ok()?;
    let packages = path.ancestors().skip(1).filter(|folder| folder.join("__init__.py").is_file());
    let root = packages.last()?.parent()?;
    let within = path.strip_prefix(root).ok()?.to_str()?;
    fs::read_dir(root).ok()?.flatten().find_map(|entry| {
        let folder = entry.file_name().into_string().ok()?;
        let (name, version) = folder.strip_suffix(".dist-info")?.split_once('-')?;
        let record = fs::read_to_string(entry.path().join("RECORD")).ok()?;
        let is_listed = record.lines().any(|line| line.split(',').next() == Some(within));
        is_listed.then(|| PackagedFile { name: name.replace('_', "-"), version: version.into(), path: within.into() })
    })
}
