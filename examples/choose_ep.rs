//! Fits r* to timings of your own, and plans an EP: `cargo run --release --example choose_ep [RESULT]`.

use std::error::Error;
use std::path::Path;

use moe_rstar::{Catalogue, Curve, Gbps, Machine, Micros, Model, Planner, Precision, Profile, Timing, smallest_ep};

fn main() -> Result<(), Box<dyn Error>> {
    let (model, precision) = (Model::find("deepseek-v4.1-flash")?, Precision::Fp4Fp8);
    let mut machine = Machine::of(Catalogue::load(None)?.get("b200")?, precision)?;

    // Made-up timings stand in for yours: 20 µs fixed, 3 µs to read an expert, and a knee at 110 rows.
    let timing =
        |rows: f64, experts| Timing::new(rows, experts, Micros(20.0 + 3.0 * experts * (rows / 110.0).hypot(1.0)));
    let timings = (0..13).flat_map(|octave| [6.0, 24.0, 96.0].map(|experts| timing(2f64.powi(octave), experts)));
    let mut curve = Curve::new(timings.collect(), model.parameters(), precision);
    // With the peaks known, timings that beat them are refused.
    (curve.peak_tbps, curve.peak_tflops) = (Some(machine.peak.tbps), Some(machine.peak.tflops));
    match curve.fit() {
        Ok(knee) => println!(
            "Made-up timings: r* = {:.0} at {} and {}, which decode reaches at EP {:.1}.",
            knee.r_star,
            knee.achieved.tbps,
            knee.achieved.tflops,
            smallest_ep(knee.r_star, &model, 256)
        ),
        Err(refusal) => println!("{refusal}"),
    }

    // Eight nodes of eight GPUs, each GPU with a 400 Gb/s NIC.
    machine.gpus = Some(64);
    machine.nic_gbps = Some(Gbps(50.0));
    let mut planner = Planner::new(model, precision, machine);
    if let Some(result) = std::env::args_os().nth(1) {
        planner.profile = Some(Profile::read(Path::new(&result), &planner.model, precision)?);
    }
    let plan = planner.plan()?;
    println!("Plan ({}):", plan.origin);
    plan.advice.iter().for_each(|advice| println!("{}", advice.reason));
    Ok(())
}
