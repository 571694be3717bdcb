//! A `result.json` that was saved again or edited by hand.

use serde_json::{Value, json};

use crate::samples::{IMPORTED_RESULT, RUN_RESULT};
use crate::support::{Folder, assert_near};

/// Each edit must be refused by the edited field's name.
#[track_caller]
fn assert_refused(result: &Value, edits: &[(&str, Value, &str)]) {
    for (pointer, value, cause) in edits {
        let mut edited = result.clone();
        *edited.pointer_mut(pointer).unwrap() = value.clone();
        let folder = Folder::with("result.json", edited.to_string());
        folder.rejects("plan --profile result.json", &format!("result.json: {cause}"));
    }
}

#[test]
fn a_result_that_was_saved_again_reads_the_same() {
    for result in [&*IMPORTED_RESULT, &*RUN_RESULT] {
        assert_near(&result["fits"][0]["r_star"], 100.0, 1e-3);
        let text = format!("{result:#}");
        let forms = [
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
            text.replace("\"r_star\"", "\"note\": [1], \"R_Star\""),
            text.replace("\"schema\": 2", "\"schema\": 2.0"),
        ];
        forms.into_iter().for_each(|form| assert_eq!(&Folder::with("saved", form).json("fit saved"), result));
    }
}

#[test]
fn a_run_whose_driver_gave_no_memory_clock_still_opens() {
    let mut run = RUN_RESULT.clone();
    run["fits"][0]["peak_device_clocks"] = json!({"tbps": 0, "tflops": 4500});
    assert_eq!(Folder::with("result.json", run.to_string()).json("fit ."), *RUN_RESULT);
}

#[test]
fn an_edited_fit_is_refused() {
    let edits = [
        ("/schema", json!(0), "`schema` is 0"),
        ("/fits/0/r_star", json!(-1), "`fits[0].r_star` is -1"),
        ("/origin", json!("IMPORTED"), "`origin` cannot be read: unknown variant `IMPORTED`"),
        (
            "/fits/0/details/r90",
            json!(1e300),
            "`fits[0].details.r90` cannot be read: invalid type: string \"1e300 (out of",
        ),
        ("/fits/0/r_star", json!(500), "`fits[0].r_star` is 500.0, outside its `interval`"),
        ("/fits/0/r_star", json!("NaN"), "`fits[0].r_star` cannot be read: invalid type: string \"NaN\""),
        ("/fits/0/tbps", json!(0), "`fits[0].tbps` is 0"),
        ("/fits/0/tflops", Value::Null, "`fits[0].tflops` is missing"),
        ("/fits/0/details/p", json!(0.5), "`fits[0].details.p` is 0.5"),
        ("/fits/0/precision", json!("fp88"), "`fits[0].precision` cannot be read: unknown precision `fp88`; did you"),
    ];
    assert_refused(&IMPORTED_RESULT, &edits);
    assert_refused(&RUN_RESULT, &edits);
    let mistyped = RUN_RESULT.to_string().replace("\"ceilings\"", "\"celings\"");
    Folder::with("result.json", mistyped).rejects("fit .", "`celings` is an unknown key; did you mean `ceilings`?");
}

#[test]
fn an_edited_import_is_refused() {
    let edits = [
        ("/fits/0/curve", json!(1), "`fits[0].curve` is 1"),
        ("/fits/0/swept/experts", json!([96, 24]), "`fits[0].swept.experts` must have its lower end first"),
        ("/links/1/beta_gbps", json!(0), "`links[1].beta_gbps` is 0"),
        ("/links/1/alpha_us", Value::Null, "`links[1].alpha_us` cannot be read: invalid type: null"),
        (
            "/curves/0/points/7/time_us",
            json!("9 µs"),
            "`curves[0].points[7].time_us` cannot be read: invalid type: string",
        ),
        ("/curves/0/datasheet/sms", json!(0), "`curves[0].datasheet.sms` is 0"),
        ("/transfers/0/points/2", json!([4096, 0]), "`transfers[0].points[2]` is 0"),
    ];
    assert_refused(&IMPORTED_RESULT, &edits);
    let renamed = IMPORTED_RESULT.to_string().replacen("\"kernel\":\"NCCL\"", "\"kernel\":\"nccl\"", 1);
    Folder::with("result.json", renamed).rejects("fit .", "`links[0]` has other names");
}

#[test]
fn an_edited_run_is_refused() {
    let edits = [
        ("/config/rounds", json!(4_000_000_000u32), "`config.rounds` is 4000000000"),
        ("/config/regimes", json!([]), "`config.regimes` is empty"),
        ("/kernels", json!([]), "`kernels` is empty"),
        ("/kernels/0/shape_multiple/k", json!(0), "`kernels[0].shape_multiple.k` is 0"),
        ("/model/matrices", json!(1), "`model.matrices` is 1"),
        ("/device/name", json!(7), "`device.name` cannot be read: invalid type: integer `7`"),
        ("/points/3/time_us", json!(0), "`points[3].time_us` is 0"),
        (
            "/points/3/gemms/0/rounds/0/time_us",
            json!(-1),
            "`points[3].gemms[0].rounds[0].time_us` cannot be read: -1.0",
        ),
        ("/points/3/experts", json!(1.5), "`points[3].experts` cannot be read: invalid type: floating point `1.5`"),
        ("/points/3/kernel", json!("other"), "`points[3].kernel` is not one of"),
        ("/points/3/gemms/1/rounds", json!([]), "`points[3].gemms[1].rounds` is empty"),
    ];
    assert_refused(&RUN_RESULT, &edits);
}
