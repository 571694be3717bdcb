//! The journal: one JSON line for each thing learned, written as it is learned.

mod soundness;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::communication::{LinkVisit, Roster};
use super::result::{Failure, RESULT_FILE, Tenant};
use super::setup::Setup;
use super::{SCHEMA, StoreError, io_error};
use crate::spec::config::Regime;
use crate::spec::exchange::LinkKernel;
use crate::spec::hardware::Sensors;
use crate::spec::model::Gemm;
use crate::spec::routing::Routing;
use crate::spec::threshold::Rates;
use crate::spec::units::{Bytes, Mhz, Micros};
use crate::spec::workload::Probe;

pub const JOURNAL_FILE: &str = "journal.jsonl";
/// A power cut loses no more than this. Waiting for the disk after every line would let the GPU cool.
const BETWEEN_SYNCS: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GridPoint {
    pub routing: Routing,
    pub experts: u32,
    /// For each expert, before any unevenness.
    pub rows: u32,
}

/// One GEMM of one point, on one kernel variant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Case {
    pub gemm: Gemm,
    #[serde(flatten)]
    pub point: GridPoint,
    pub kernel: String,
    pub tile: String,
}

/// The samples of one visit to a case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    pub launches_per_sample: u32,
    /// Each sample's time for one launch.
    pub times_us: Vec<Micros>,
    /// The positions of the samples taken while the device was throttled.
    pub throttled: Vec<usize>,
    /// The device's timer over the host's, for the same work.
    pub timer_ratio: f64,
    pub clock_mhz: Option<Mhz>,
    pub sensors: Sensors,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Visit {
    pub case: Case,
    pub regime: Regime,
    pub round: u32,
    /// Seconds since the run first started.
    pub at_s: f64,
    pub samples: Samples,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// The case gave the right output, and took this long in the tuning pass.
    Trial {
        case: Case,
        time_us: Micros,
    },
    Visit(Visit),
    Ceilings {
        round: u32,
        rates: Rates,
    },
    /// `timed` is a launch's bytes or operations and its samples, or `None` where this GPU has no such probe.
    Probe {
        probe: Probe,
        round: u32,
        timed: Option<(f64, Samples)>,
    },
    Failure(Failure),
    Tenant(Tenant),
    Roster(Roster),
    LinkVisit(LinkVisit),
    /// The kernel gave wrong output.
    LinkFailure {
        kernel: LinkKernel,
        detail: String,
    },
    LinkTenant {
        rank: u32,
        tenant: Tenant,
    },
}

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
    file: File,
    synced: Instant,
    /// Some cluster file systems cannot lock at all, which is no reason to refuse to run.
    pub is_locked: bool,
    pub started_unix_s: f64,
    pub entries: Vec<Entry>,
}

impl Journal {
    pub fn create(folder: &Path, setup: &Setup, now_unix_s: f64) -> Result<Self, StoreError> {
        fs::create_dir_all(folder).map_err(io_error(folder))?;
        refuse_result_in(folder)?;
        let (journal, text) = Self::lock(folder)?;
        if !text.is_empty() {
            return Err(StoreError::Occupied(folder.to_owned()));
        }
        journal.start(setup, now_unix_s)
    }

    pub fn resume(folder: &Path, setup: &Setup, now_unix_s: f64) -> Result<Self, StoreError> {
        let (mut journal, text) = Self::lock_existing(folder)?;
        let Some(stored) = journal.read(&text)? else {
            // The first run was killed before its first line, so a result here is not its own.
            return refuse_result_in(folder).and_then(|()| journal.start(setup, now_unix_s));
        };
        if let Some(what) = stored.first_difference(setup) {
            return Err(StoreError::Changed { path: folder.to_owned(), what });
        }
        journal.cut_to(text.len()).map(|()| journal)
    }

    /// Opens a journal only to read it, whichever machine and build wrote it.
    pub fn replay(folder: &Path) -> Result<(Self, Setup), StoreError> {
        let (mut journal, text) = Self::lock_existing(folder)?;
        let setup = journal.read(&text)?.ok_or_else(|| StoreError::NothingToResume(folder.to_owned()))?;
        soundness::check_setup(&setup).map_err(|cause| journal.damaged(1, cause))?;
        for (entry, line) in journal.entries.iter().zip(2..) {
            soundness::check_entry(entry).map_err(|cause| journal.damaged(line, cause))?;
        }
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

    /// The entry counts for this process's result even if the disk cannot take it.
    pub fn append(&mut self, entry: Entry) -> Result<(), StoreError> {
        let written = self.write_line(&entry);
        self.entries.push(entry);
        written
    }

    fn lock_existing(folder: &Path) -> Result<(Self, Vec<u8>), StoreError> {
        if Self::exists_in(folder) { Self::lock(folder) } else { Err(StoreError::NothingToResume(folder.to_owned())) }
    }

    /// Opens and locks the file, and returns its whole lines. A line cut short by a crash is left out.
    fn lock(folder: &Path) -> Result<(Self, Vec<u8>), StoreError> {
        let path = folder.join(JOURNAL_FILE);
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(&path).map_err(io_error(&path))?;
        let is_locked = match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(StoreError::Locked(folder.to_owned())),
            outcome => outcome.is_ok(),
        };
        let mut text = Vec::new();
        file.read_to_end(&mut text).map_err(io_error(&path))?;
        text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
        Ok((Self { path, file, synced: Instant::now(), is_locked, started_unix_s: 0.0, entries: Vec::new() }, text))
    }

    /// Takes in the entries of `text`, and returns the setup in its first line, if it has one.
    fn read(&mut self, text: &[u8]) -> Result<Option<Setup>, StoreError> {
        let mut lines = text.split_inclusive(|&byte| byte == b'\n').zip(1..);
        let Some(first) = lines.next() else { return Ok(None) };
        let Version { schema } = self.parse(first)?;
        if schema > SCHEMA {
            return Err(self.damaged(1, format!("it has schema {schema}, and this rstar reads up to {SCHEMA}")));
        }
        let header: Header = self.parse(first)?;
        self.started_unix_s = header.started_unix_s;
        self.entries = lines.map(|line| self.parse(line)).collect::<Result<_, _>>()?;
        Ok(Some(header.setup))
    }

    fn cut_to(&self, len: usize) -> Result<(), StoreError> {
        self.file.set_len(len as u64).map_err(io_error(&self.path))
    }

    fn start(mut self, setup: &Setup, now_unix_s: f64) -> Result<Self, StoreError> {
        self.cut_to(0)?;
        self.started_unix_s = now_unix_s;
        self.write_line(&Header { schema: SCHEMA, started_unix_s: now_unix_s, setup: setup.clone() }).map(|()| self)
    }

    fn parse<'a, T: Deserialize<'a>>(&self, (text, line): (&'a [u8], usize)) -> Result<T, StoreError> {
        serde_json::from_slice(text).map_err(|error| self.damaged(line, error.to_string()))
    }

    fn damaged(&self, line: usize, cause: String) -> StoreError {
        StoreError::Damaged { path: self.path.clone(), line, cause }
    }

    fn write_line(&mut self, value: &impl Serialize) -> Result<(), StoreError> {
        let mut write = || {
            self.file.write_all((serde_json::to_string(value)? + "\n").as_bytes())?;
            if self.synced.elapsed() > BETWEEN_SYNCS {
                self.file.sync_data()?;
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
