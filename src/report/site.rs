//! Lays several results out as folders of reports, under one index.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::folder::{write_page, write_texts};
use super::page::index::{IndexAnswer, IndexEntry, answers, index};
use super::page::listing::{MOST_REPORTS, curve_folder, listed, result_folder};
use super::page::options::{INDEX, METHOD, Neighbours, PageOptions, REPORT, page_in};
use super::page::{ReportInput, method, report};
use super::wording::only_if;
use crate::record::StoreError;
use crate::result::BenchResult;
use crate::spec::input::InputError;

pub struct Site<'a> {
    /// For each result, its reports. The first lies in the result's folder, and the others in folders within that.
    entries: Vec<IndexEntry<'a>>,
    counts: Vec<usize>,
    /// Kernels that got no report.
    left_out: usize,
    is_compact: bool,
}

impl<'a> Site<'a> {
    pub fn new(results: &'a [BenchResult], options: PageOptions<'a>) -> Result<Self, InputError> {
        let (mut taken, mut pages, mut counts, mut left_out) = (BTreeSet::new(), Vec::new(), Vec::new(), 0);
        let mut unused = |plain: String| {
            let mut names = [plain.clone()].into_iter().chain((2..).map(|number| format!("{plain}-{number}")));
            names.find(|name| taken.insert(name.clone())).unwrap_or_default()
        };
        for result in results {
            let mut fits = listed(result, options.question)?;
            left_out += fits.split_off(fits.len().min(MOST_REPORTS)).len();
            let main = fits.first().copied();
            let folder = unused(result_folder(result, main.map(|fit| &result.curves[fit])));
            pages.push((folder.clone(), result, main));
            for &fit in fits.iter().skip(1) {
                pages.push((unused(format!("{folder}/{}", curve_folder(&result.curves[fit]))), result, Some(fit)));
            }
            counts.push(fits.len().max(1));
        }
        let entry = |(folder, result, fit)| IndexEntry { folder, input: ReportInput::of_fit(result, fit, options) };
        let entries = pages.into_par_iter().map(entry).collect();
        Ok(Self { entries, counts, left_out, is_compact: options.is_compact })
    }

    fn by_result(&self) -> Vec<&[IndexEntry<'a>]> {
        let mut rest = self.entries.as_slice();
        self.counts.iter().filter_map(|&count| rest.split_off(..count)).collect()
    }

    /// Each result's.
    pub fn folders(&self) -> Vec<&str> {
        self.by_result().into_iter().map(|entries| entries[0].folder.as_str()).collect()
    }

    pub fn answers(&self) -> Vec<IndexAnswer> {
        answers(&self.entries)
    }

    /// Returns the path of the index.
    pub fn write(&self, out: &Path) -> Result<PathBuf, StoreError> {
        let pages = self.by_result().into_iter().flat_map(|entries| entries.iter().map(move |entry| (entry, entries)));
        Vec::from_iter(pages).into_par_iter().try_for_each(|(entry, entries)| {
            let page = report(&entry.input, &neighbours(entry, entries));
            write_page(&page, &out.join(&entry.folder), REPORT, self.is_compact).map(drop)
        })?;
        let note = format!(
            "A result has at most {MOST_REPORTS} rows here. Its data holds the other {} kernels.",
            self.left_out
        );
        write_texts(&method(true), out, METHOD, self.is_compact)?;
        write_page(&index(&self.entries, only_if(self.left_out > 0, note)), out, INDEX, self.is_compact)
    }
}

fn neighbours(entry: &IndexEntry, of_result: &[IndexEntry]) -> Neighbours {
    let (to_data, to_index) = if entry.folder == of_result[0].folder { ("", "../") } else { ("../", "../../") };
    let link = |other: &IndexEntry| Some((other.input.fit?, page_in(&format!("{to_index}{}/", other.folder), REPORT)));
    let others = of_result.iter().filter(|other| other.folder != entry.folder).filter_map(link).collect();
    Neighbours { to_data, to_index: Some(to_index), others, ..Neighbours::default() }
}
