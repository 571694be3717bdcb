//! The journal: one JSON line for each thing learned, written as it is learned.

mod soundness;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::communication::Topology;
use super::entry::Entry;
use super::migrate::{self, journal::OldEntry};
use super::result::RESULT_FILE;
use super::setup::Setup;
use super::{StoreError, io_error};
use crate::spec::units::Bytes;

pub const JOURNAL_FILE: &str = "journal.jsonl";
const SCHEMA: u32 = 2;
/// A power cut loses no more than this.
const BETWEEN_SYNCS: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Header {
    schema: u32,
    started_unix_s: f64,
    setup: Setup,
}

/// Read first, since another schema may have another header.
#[derive(Deserialize)]
struct Version {
    schema: u32,
}

/// An open journal. Its lock keeps other runs out of the folder.
pub struct Journal {
    path: PathBuf,
    /// `None` for a rank other than 0, which stores nothing.
    file: Option<File>,
    synced: Instant,
    /// Waits for the disk, so that the GPU need not.
    syncing: Option<JoinHandle<io::Result<()>>>,
    pub started_unix_s: f64,
    pub entries: Vec<Entry>,
    /// What was amiss with the file, and is no reason to stop.
    pub warnings: Vec<String>,
}

fn now_unix_s() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Journal {
    pub fn in_memory() -> Self {
        let (path, file, entries, warnings) = Default::default();
        Self { path, file, synced: Instant::now(), syncing: None, started_unix_s: now_unix_s(), entries, warnings }
    }

    pub fn create(folder: &Path, setup: &Setup) -> Result<Self, StoreError> {
        fs::create_dir_all(folder).map_err(io_error(folder))?;
        refuse_result_in(folder)?;
        let (journal, text) = Self::lock(folder, true)?;
        if !text.is_empty() {
            return Err(StoreError::Occupied(folder.to_owned()));
        }
        journal.start(setup)
    }

    pub fn resume(folder: &Path, setup: &Setup) -> Result<Self, StoreError> {
        let (mut journal, text) = Self::lock_existing(folder, true)?;
        let Some(stored) = journal.read(&text)? else {
            // The first run was killed before its first line, so a result here is not its own.
            return refuse_result_in(folder).and_then(|()| journal.start(setup));
        };
        if let Some(what) = stored.first_difference(setup) {
            return Err(StoreError::Changed { path: folder.to_owned(), what });
        }
        journal.cut_to(text.len()).map(|()| journal)
    }

    /// Opens a journal only to read it, whichever machine and build wrote it.
    pub fn replay(folder: &Path) -> Result<(Self, Setup), StoreError> {
        let (mut journal, text) = Self::lock_existing(folder, false)?;
        let setup = journal.read(&text)?.ok_or_else(|| StoreError::NothingToResume(folder.to_owned()))?;
        soundness::check_setup(&setup).map_err(|cause| journal.damaged(1, cause))?;
        Ok((journal, setup))
    }

    pub fn exists_in(folder: &Path) -> bool {
        folder.join(JOURNAL_FILE).exists()
    }

    /// The free memory that the run in `folder` was planned for. Whatever is wrong with its journal, `resume` reports.
    pub fn planned_free_memory(folder: &Path) -> Option<Bytes> {
        let line = BufReader::new(File::open(folder.join(JOURNAL_FILE)).ok()?).lines().next()?.ok()?;
        serde_json::from_str::<Header>(&line).ok()?.setup.free_memory_bytes
    }

    /// Seconds since the run first started.
    pub fn elapsed_s(&self) -> f64 {
        (now_unix_s() - self.started_unix_s).max(0.0)
    }

    /// The ranks that links were last measured on.
    pub fn topology(&self) -> Option<&Topology> {
        self.entries.iter().rev().find_map(|entry| if let Entry::Topology(found) = entry { Some(found) } else { None })
    }

    /// The entry counts for this process's result even if the disk cannot take it.
    pub fn append(&mut self, entry: Entry) -> Result<(), StoreError> {
        let written = self.write_line(&entry);
        self.entries.push(entry);
        written
    }

    fn lock_existing(folder: &Path, writes: bool) -> Result<(Self, Vec<u8>), StoreError> {
        if Self::exists_in(folder) {
            Self::lock(folder, writes)
        } else {
            Err(StoreError::NothingToResume(folder.to_owned()))
        }
    }

    /// Opens and locks the file, and returns its whole lines. A line cut short by a crash is left out.
    fn lock(folder: &Path, writes: bool) -> Result<(Self, Vec<u8>), StoreError> {
        let (path, mut journal, mut text) = (folder.join(JOURNAL_FILE), Self::in_memory(), Vec::new());
        let mut file =
            OpenOptions::new().read(true).append(writes).create(writes).open(&path).map_err(io_error(&path))?;
        match if writes { file.try_lock() } else { file.try_lock_shared() } {
            Err(TryLockError::WouldBlock) => return Err(StoreError::Locked(folder.to_owned())),
            // Some cluster file systems cannot lock at all, which is no reason to refuse to run.
            Err(_) if writes => {
                journal
                    .warnings
                    .push("this file system cannot lock files, so start no other run in the same folder".into());
            }
            _ => {}
        }
        file.read_to_end(&mut text).map_err(io_error(&path))?;
        text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
        Ok((Self { path, file: Some(file), ..journal }, text))
    }

    /// Takes in the entries of `text`, and returns the setup in its first line, if it has one.
    fn read(&mut self, text: &[u8]) -> Result<Option<Setup>, StoreError> {
        let mut lines = text.split(|&byte| byte == b'\n').zip(1..).filter(|(text, _)| !text.trim_ascii().is_empty());
        let Some(first) = lines.next() else { return Ok(None) };
        let Version { schema } = self.parse(first)?;
        if schema > SCHEMA {
            return Err(self.damaged(1, format!("it has schema {schema}, and this rstar reads up to {SCHEMA}")));
        }
        let mut header: serde_json::Value = self.parse(first)?;
        header.get_mut("setup").into_iter().for_each(migrate::setup::migrate);
        let Header { started_unix_s, setup, .. } = self.parse((header.to_string().as_bytes(), first.1))?;
        let first_regime =
            setup.regimes().first().copied().ok_or_else(|| self.damaged(1, "`regimes` is empty".into()))?;
        self.started_unix_s = started_unix_s;
        for (whole, line) in lines {
            // After a power cut, blocks that never reached the disk read as zeros. A whole entry may follow them.
            let text = whole.rsplit(|&byte| byte == 0).next().unwrap_or(whole);
            let old = (schema == 1).then(|| serde_json::from_slice::<OldEntry>(text).ok()).flatten();
            let entry = old.map_or_else(|| self.parse((text, line)), |old| Ok(old.migrate(first_regime)));
            if text.len() < whole.len() {
                let cause = "has a block of zeros, as a power cut leaves; the steps that it held count as not done";
                self.warnings.push(format!("line {line} of the journal {cause}"));
                if entry.is_err() {
                    continue;
                }
            }
            let entry = entry?;
            soundness::check_entry(&entry).map_err(|cause| self.damaged(line, cause))?;
            self.entries.push(entry);
        }
        Ok(Some(setup))
    }

    fn cut_to(&self, len: usize) -> Result<(), StoreError> {
        self.file.iter().try_for_each(|file| file.set_len(len as u64)).map_err(io_error(&self.path))
    }

    fn start(mut self, setup: &Setup) -> Result<Self, StoreError> {
        self.cut_to(0)?;
        self.write_line(&Header { schema: SCHEMA, started_unix_s: self.started_unix_s, setup: setup.clone() })
            .map(|()| self)
    }

    fn parse<'a, T: Deserialize<'a>>(&self, (text, line): (&'a [u8], usize)) -> Result<T, StoreError> {
        let mut json = serde_json::Deserializer::from_slice(text);
        let value = serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string());
        let whole = value.and_then(|value| json.end().map(|()| value).map_err(|error| error.to_string()));
        whole.map_err(|cause| self.damaged(line, cause))
    }

    fn damaged(&self, line: usize, cause: String) -> StoreError {
        StoreError::Damaged { path: self.path.clone(), line, cause }
    }

    fn write_line(&mut self, value: &impl Serialize) -> Result<(), StoreError> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let mut write = || {
            file.write_all((serde_json::to_string(value)? + "\n").as_bytes())?;
            if let Some(ended) = self.syncing.take_if(|syncing| syncing.is_finished()) {
                ended.join().expect("a sync does not panic")?;
            }
            if self.syncing.is_none() && self.synced.elapsed() > BETWEEN_SYNCS {
                // A file of its own, since a copy of the first would hold the folder's lock.
                let same = File::open(&self.path)?;
                self.syncing = Some(thread::spawn(move || same.sync_data()));
                self.synced = Instant::now();
            }
            Ok(())
        };
        write().map_err(io_error(&self.path))
    }
}

fn refuse_result_in(folder: &Path) -> Result<(), StoreError> {
    if folder.join(RESULT_FILE).exists() { Err(StoreError::Occupied(folder.to_owned())) } else { Ok(()) }
}
