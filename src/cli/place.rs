//! `rstar place`.

use std::path::PathBuf;

use super::exit::Exit;
use super::output::{Printer, tell};
use super::overwrite::refuse_overwrite;
use super::plan_flags::PlanFlags;
use crate::measure::MeasureError;
use crate::plan::balance::{Balance, Redundant};
use crate::plan::planner::Planner;
use crate::record::file::write_file;
use crate::report::plan::placement::{self, ServingEngine};
use crate::spec::input::InputError;
use crate::spec::threshold::DECODE_TOKENS;
use crate::spec::units::Bytes;

#[derive(clap::Args)]
#[command(mut_arg("load", |load| load.required(true)))]
#[command(mut_arg("ep", |ep| ep.required(true).value_name("N").help("The GPUs in the group")))]
pub struct PlaceArguments {
    /// The engine that will take the placement
    #[arg(long, value_enum)]
    format: ServingEngine,
    /// Write to this file, rather than to standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    flags: PlanFlags,
}

pub fn run(arguments: &PlaceArguments, printer: Printer) -> Result<Exit, MeasureError> {
    let PlaceArguments { format, out, flags } = arguments;
    out.as_deref().map_or(Ok(()), |out| refuse_overwrite(out, flags.inputs()))?;
    let Some(planners) = flags.planners(Balance::Time)? else { return Ok(Exit::Inconclusive) };
    let ([planner], &[ep]) = (&planners[..], &planners[0].eps[..]) else {
        return Err(
            InputError("a placement is for one GPU and one EP size; `rstar plan` compares several".into()).into()
        );
    };
    let (planner, tokens, kv) = step_to_place_for(planner, &flags.tokens)?;
    let deployment = planner.deploy(tokens, ep, kv)?;
    let (record, text) = placement::file(&deployment, *format);
    out.iter().try_for_each(|path| write_file(path, &format!("{text}\n")))?;
    if printer.json || out.is_none() {
        printer.print_verbatim(&record, &text)?;
    }
    placement::remarks(&deployment, *format).iter().for_each(|remark| tell(remark));
    out.iter().for_each(|path| tell(&format!("Wrote {}", path.display())));
    Ok(Exit::Done)
}

/// The tokens on each GPU and the KV cache beside them. With requests, they are those of the plan's pick.
fn step_to_place_for(planner: &Planner, tokens: &[u32]) -> Result<(Planner, u32, Bytes), InputError> {
    let several = |what: &str| Err(InputError(format!("a placement is made for one step; give {what}")));
    match (&planner.demand, tokens) {
        (None, []) => Ok((Planner { tokens: vec![DECODE_TOKENS], ..planner.clone() }, DECODE_TOKENS, Bytes(0))),
        (None, &[tokens]) => Ok((planner.clone(), tokens, Bytes(0))),
        (None, _) => several("one count of --tokens"),
        (Some(_), [_, ..]) => several("--tokens or --requests, but not both"),
        (Some(demand), []) => {
            let plan = planner.plan()?;
            let reason = plan.serving_advice.as_ref().map(|advice| advice.reason.clone()).unwrap_or_default();
            let pick = plan.serving_pick().ok_or_else(|| InputError(reason.clone()))?;
            tell(&reason);
            let is_auto = planner.redundant == Redundant::Auto;
            let redundant = if is_auto { Redundant::AtLeast(pick.redundant) } else { planner.redundant };
            Ok((Planner { redundant, ..planner.clone() }, pick.tokens, demand.kv(pick.requests)))
        }
    }
}
