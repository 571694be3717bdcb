//! The journal: one JSON line for each thing learned, written as it is learned.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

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
use crate::spec::units::{Mhz, Micros};
use crate::spec::workload::Probe;

const JOURNAL_FILE: &str = "journal.jsonl";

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

/// An open journal. Its lock keeps other runs out of the folder.
pub struct Journal {
    path: PathBuf,
    file: File,
    pub started_unix_s: f64,
    pub entries: Vec<Entry>,
}

impl Journal {
    pub fn create(folder: &Path, setup: &Setup, now_unix_s: f64) -> Result<Self, StoreError> {
        fs::create_dir_all(folder).map_err(io_error(folder))?;
        if folder.join(RESULT_FILE).exists() {
            return Err(StoreError::Occupied(folder.to_owned()));
        }
        let (mut journal, text) = Self::lock(folder)?;
        if !text.is_empty() {
            return Err(StoreError::Occupied(folder.to_owned()));
        }
        journal.start(setup, now_unix_s)?;
        Ok(journal)
    }

    pub fn resume(folder: &Path, setup: &Setup, now_unix_s: f64) -> Result<Self, StoreError> {
        if !folder.join(JOURNAL_FILE).exists() {
            return Err(StoreError::NothingToResume(folder.to_owned()));
        }
        let (mut journal, text) = Self::lock(folder)?;
        let mut lines = text.lines().zip(1..);
        let Some(first) = lines.next() else {
            journal.start(setup, now_unix_s)?;
            return Ok(journal);
        };
        let header: Header = journal.parse(first)?;
        let newer = (header.schema != SCHEMA).then_some("schema");
        if let Some(what) = newer.or(header.setup.first_difference(setup)) {
            return Err(StoreError::Changed { path: folder.to_owned(), what });
        }
        journal.started_unix_s = header.started_unix_s;
        journal.entries = lines.map(|line| journal.parse(line)).collect::<Result<_, _>>()?;
        Ok(journal)
    }

    pub fn append(&mut self, entry: Entry) -> Result<(), StoreError> {
        self.write_line(&entry)?;
        self.entries.push(entry);
        Ok(())
    }

    /// Opens and locks the file, and returns its whole lines. A line cut short by a crash is dropped.
    fn lock(folder: &Path) -> Result<(Self, String), StoreError> {
        let path = folder.join(JOURNAL_FILE);
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(&path).map_err(io_error(&path))?;
        // Some cluster file systems cannot lock at all, which is no reason to refuse to run.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(StoreError::Locked(folder.to_owned()));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(io_error(&path))?;
        bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
        file.set_len(bytes.len() as u64).map_err(io_error(&path))?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        Ok((Self { path, file, started_unix_s: 0.0, entries: Vec::new() }, text))
    }

    fn start(&mut self, setup: &Setup, now_unix_s: f64) -> Result<(), StoreError> {
        self.started_unix_s = now_unix_s;
        self.write_line(&Header { schema: SCHEMA, started_unix_s: now_unix_s, setup: setup.clone() })
    }

    fn parse<'a, T: Deserialize<'a>>(&self, (text, line): (&'a str, usize)) -> Result<T, StoreError> {
        serde_json::from_str(text).map_err(|error| StoreError::Damaged {
            path: self.path.clone(),
            line,
            cause: error.to_string(),
        })
    }

    fn write_line(&mut self, value: &impl Serialize) -> Result<(), StoreError> {
        let line = serde_json::to_string(value).map_err(std::io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes())).map_err(io_error(&self.path))
    }
}
