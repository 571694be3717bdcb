//! A plan in the terminal: the advice last, where the eye lands.

use textwrap::WordSplitter::NoHyphenation;

use super::knee::with_interval;
use super::{list, side_by_side, table};
use crate::plan::advice::{phase, rows_text};
use crate::plan::outcome::{Advice, Basis, Plan, Row, Times};
use crate::spec::units::rounded;

/// Sentences are folded to this many columns.
const WIDTH: usize = 116;

pub fn render(plan: &Plan) -> String {
    let mut sections = vec![heading(plan), rates(plan)];
    sections.extend(plan.advice.iter().map(|advice| steps(plan, advice)));
    let notes = plan.notes.iter().cloned().chain([format!("No time here includes {}.", list(&plan.not_timed))]);
    sections.push(notes.map(|note| folded(&format!("Note: {note}"))).collect::<Vec<_>>().join("\n"));
    sections.push(plan.advice.iter().map(|advice| folded(&advice.reason)).collect::<Vec<_>>().join("\n"));
    sections.join("\n\n")
}

fn heading(plan: &Plan) -> String {
    let (model, machine) = (&plan.model, &plan.machine);
    let layers = model.moe_layers.map(|layers| format!(", {layers} MoE layers")).unwrap_or_default();
    let gpus = machine.gpus.map(|gpus| format!("{gpus} × ")).unwrap_or_default();
    let emulated = if plan.origin == Basis::Emulated { "emulated " } else { "" };
    let mut lines = vec![
        format!("{gpus}{emulated}{}, {}", machine.name, plan.precision),
        format!("{model}, {} shared{layers}", rows_text(model.shared_experts)),
    ];
    lines.extend(plan.profile.iter().map(|profile| {
        let variant = profile.variant.as_ref().map(|variant| format!(" ({variant})")).unwrap_or_default();
        let (hidden, intermediate) = (profile.model.hidden, profile.model.intermediate);
        let scaled = if plan.scaled { " and scaled to this model" } else { "" };
        format!("{} profile: {}{variant}, timed on {hidden}x{intermediate}{scaled}", profile.origin, profile.kernel)
    }));
    lines.join("\n")
}

fn rates(plan: &Plan) -> String {
    let (machine, profile, peak) = (&plan.machine, plan.profile.as_ref(), plan.machine.peak);
    let share = |rate: String, share: f64| format!("{rate} ({:.0}% of peak)", 100.0 * share);
    let tbps = profile.map(|profile| profile.achieved.tbps).map(|own| share(own.to_string(), own / peak.tbps));
    let tflops = profile.map(|profile| profile.achieved.tflops).map(|own| share(own.to_string(), own / peak.tflops));
    let activations = plan.r_star_formula_with_activations.map(|apart| {
        let fused = plan.r_star_formula_with_fused_activations.map(|fused| format!(", or {} fused", rounded(fused)));
        rounded(apart) + &fused.unwrap_or_default()
    });
    let link_basis = Some(machine.link_basis).filter(|&basis| basis != machine.peak_basis);
    let link = machine.link_gbps.to_string() + &link_basis.map(|basis| format!(" ({basis})")).unwrap_or_default();
    let table = side_by_side([
        ("", Some(format!("peak ({})", machine.peak_basis)), profile.map(|profile| profile.origin.to_string())),
        (
            "r*, rows per expert",
            Some(rounded(plan.r_star_formula)),
            profile.map(|profile| with_interval(profile.r_star, profile.interval)),
        ),
        ("  with activation traffic", activations, None),
        ("Weight bandwidth", Some(peak.tbps.to_string()), tbps),
        ("Arithmetic", Some(peak.tflops.to_string()), tflops),
        ("Fixed cost", None, profile.filter(|profile| !profile.apparent_only).map(|profile| profile.t0_us.to_string())),
        ("Link, one way", Some(link), None),
    ]);
    let budget = plan.budget_bytes.zip(machine.memory_bytes).map(|(budget, memory)| {
        format!("\nExperts may take {budget} of a GPU: {memory} less a reserve of {:.0}%.", 100.0 * machine.reserve)
    });
    let (out, back) = (plan.dispatch_bytes, plan.combine_bytes);
    format!("{table}\n\nA copy of a token is {out} bytes out and {back} back.{}", budget.unwrap_or_default())
}

fn steps(plan: &Plan, advice: &Advice) -> String {
    let has_profile = plan.profile.is_some();
    let last: &[_] = if has_profile { &["serial", "overlap", "from"] } else { &["layer"] };
    let header = ["", "EP", "GB", "fits", "rows", "lb", "r/r*", "compute", "weights", "comm", "slowest", "comm/comp"];
    let mut lines = vec![header.iter().chain(last).map(|&name| name.to_owned()).collect()];
    for row in plan.rows.iter().filter(|row| row.tokens == advice.tokens) {
        let mut line = [group(row, advice), terms(&row.peak)].concat();
        if has_profile {
            lines.push([line, totals(&row.peak), vec!["peak".into()]].concat());
            line = [vec![String::new(); 6], terms(&row.times), totals(&row.times), vec![basis(&row.times)]].concat();
        } else {
            line.push(format!("{:.1}", row.times.layer_us.0));
        }
        lines.push(line);
    }
    let mut text = format!("{}, one layer in µs:\n{}\n", phase(advice.tokens), table(lines, 0));
    let name = |pick: Option<u32>| pick.map_or("none".into(), |ep| format!("EP{ep}"));
    let (ep_min, formula) = (rounded(advice.ep_min), rounded(advice.ep_min_formula));
    text += &if has_profile {
        let [peak, serial, overlapped] = [advice.peak_ep, advice.serial_ep, advice.overlapped_ep].map(name);
        format!(
            "Peak: EP_min {formula}, pick {peak}. Profile: EP_min {ep_min}, pick {serial} serial, {overlapped} overlapped."
        )
    } else {
        format!("Experts reach r* at EP_min = {ep_min}.")
    };
    text
}

fn group(row: &Row, advice: &Advice) -> Vec<String> {
    let mark = if advice.recommended_ep == Some(row.ep) { "take" } else { "" };
    vec![
        if row.reachable { mark } else { "beyond" }.into(),
        row.ep.to_string(),
        row.weight_bytes.map_or("?".into(), |bytes| rounded(bytes.0 as f64 / 1e9)),
        row.fits.map_or("?", |fits| if fits { "yes" } else { "NO" }).into(),
        rows_text(row.rows_per_expert),
        format!("{:.2}", row.lb),
    ]
}

fn terms(times: &Times) -> Vec<String> {
    let apart = |figure: String| if times.comm_basis == Basis::InKernel { "-".into() } else { figure };
    vec![
        format!("{:.2}", times.r_over_r_star),
        format!("{:.1}", times.compute_us.0),
        format!("{:.1}", times.weight_read_us.0),
        apart(format!("{:.1}", times.comm_us.0)),
        times.bottleneck.to_string(),
        apart(format!("{:.2}", times.comm_over_compute)),
    ]
}

fn totals(times: &Times) -> Vec<String> {
    [times.serial_us, times.overlapped_us].map(|time| format!("{:.1}", time.0)).to_vec()
}

pub(super) fn basis(times: &Times) -> String {
    if times.basis == times.comm_basis {
        times.basis.to_string()
    } else {
        format!("{}, comm {}", times.basis, times.comm_basis)
    }
}

/// Breaks at spaces, but not before a unit, and indents the lines after the first.
fn folded(text: &str) -> String {
    let options = textwrap::Options::new(WIDTH).subsequent_indent("  ").word_splitter(NoHyphenation);
    textwrap::fill(&text.replace(" µs", "\u{a0}µs"), options).replace('\u{a0}', " ")
}
