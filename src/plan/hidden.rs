//! The shares of communication that a fused kernel was timed to hide, and the one that holds for a step.

use crate::record::layer::HiddenShare;

/// Of the nearest EP size: between the two nearest token counts, in their logarithm, and beyond them the last one's.
pub(super) fn share_at(timed: &[HiddenShare], ep: u32, tokens: f64) -> Option<f64> {
    let distance = |share: &HiddenShare| (f64::from(share.ep) / f64::from(ep)).ln().abs();
    let nearest = timed.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))?;
    let line = timed.iter().filter(|share| (&share.kernel, share.ep) == (&nearest.kernel, nearest.ep));
    let (below, above): (Vec<_>, Vec<_>) = line.partition(|share| f64::from(share.tokens) <= tokens);
    match (below.into_iter().max_by_key(|share| share.tokens), above.into_iter().min_by_key(|share| share.tokens)) {
        (Some(low), Some(high)) => {
            let steps = |tokens: f64| (tokens / f64::from(low.tokens)).ln();
            Some(low.share + (high.share - low.share) * steps(tokens) / steps(high.tokens.into()))
        }
        (low, high) => low.or(high).map(|end| end.share),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_group_is_interpolated_in_tokens_and_held_beyond_them() {
        let timed = [(2, 4, 0.1), (8, 64, 0.75), (8, 4, 0.25), (8, 1024, 1.0)].map(|(ep, tokens, share)| HiddenShare {
            kernel: "fused".into(),
            ep,
            tokens,
            share,
        });
        let at_ep_6 = [1.0, 4.0, 16.0, 64.0, 8192.0].map(|tokens| share_at(&timed, 6, tokens));
        assert_eq!(at_ep_6, [0.25, 0.25, 0.5, 0.75, 1.0].map(Some));
        assert_eq!((share_at(&timed, 3, 64.0), share_at(&[], 3, 64.0)), (Some(0.1), None));
    }
}
