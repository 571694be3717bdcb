//! Finds each kernel and link of the new result in the baselines.

use super::measure::Track;

/// One kernel or link of the new result, and itself in each baseline that has it.
pub struct Pair<'a> {
    pub bases: Vec<&'a Track<'a>>,
    pub new: &'a Track<'a>,
}

pub struct Pairing<'a> {
    pub pairs: Vec<Pair<'a>>,
    /// The names of what a baseline has, and no pair does.
    pub missing: Vec<&'a str>,
}

/// With `is_loose`, across GPUs, models or regimes, the same kernel will do; failing that, the headlines.
pub fn pair_up<'a>(before: &'a [Vec<Track<'a>>], after: &'a [Track<'a>], is_loose: bool) -> Pairing<'a> {
    let pair = |new| Pair { bases: before.iter().filter_map(|base| counterpart(new, base, is_loose)).collect(), new };
    let mut pairs: Vec<_> = after.iter().map(pair).filter(|pair| !pair.bases.is_empty()).collect();
    if pairs.is_empty() && is_loose {
        let headline = |tracks: &'a [Track<'a>]| tracks.first().filter(|track| track.finding.is_some());
        let bases: Option<Vec<_>> = before.iter().map(|base| headline(base)).collect();
        pairs.extend(bases.zip(headline(after)).map(|(bases, new)| Pair { bases, new }));
    }
    let is_paired = |track: &Track| pairs.iter().flat_map(|pair| &pair.bases).any(|base| std::ptr::eq(*base, track));
    let missing =
        super::unique(before.iter().flatten().filter(|track| !is_paired(track)).map(|track| track.name.as_str()));
    Pairing { pairs, missing }
}

fn counterpart<'a>(own: &Track, others: &'a [Track<'a>], is_loose: bool) -> Option<&'a Track<'a>> {
    let kernel = |track: &Track| {
        let fit = track.finding.as_ref()?.fit;
        Some((fit.kernel.clone(), fit.series.map(|series| series.tiles)))
    };
    let named = || others.iter().filter(|other| other.name == own.name);
    let alike = others.iter().filter(|other| own.finding.is_some() && kernel(other) == kernel(own));
    named().find(|other| other.device == own.device).or_else(|| named().chain(alike).next().filter(|_| is_loose))
}

pub fn nothing_in_common(base: &[Track], new: &[Track]) -> String {
    let names = |tracks: &[Track]| match tracks {
        [] => "nothing".into(),
        [only] => format!("`{}`", only.name),
        [first, rest @ ..] => format!("`{}` and {} more", first.name, rest.len()),
    };
    format!(
        "the results have no kernel or link in common: the baseline has {}, and the new one {}. Time the same kernels \
         on both sides, and check --kernel",
        names(base),
        names(new)
    )
}
