//! `rstar fit` on tables with a planted curve, in each format and as spreadsheets mangle them.

use serde_json::{Value, json};

use crate::samples::{as_parquet, assert_planted_link};
use crate::support::{
    Folder, MOE_HEADER, assert_near, fused_table, items, moe_lines, nccl_table, number, plain_table, planted_lines,
};

fn fit(content: impl AsRef<[u8]>, flags: &str) -> Value {
    Folder::with("table", content).json(&format!("fit table {flags}"))
}

#[track_caller]
fn assert_planted(fit: &Value) {
    assert_near(&fit["r_star"], 100.0, 1e-3);
    assert_near(&fit["t0_us"], 20.0, 1e-3);
}

#[test]
fn a_plain_table_takes_its_gpu_model_and_precision_from_flags() {
    let folder = Folder::with("table.csv", plain_table());
    let fit = &folder.json("fit table.csv --gpu h200 --model qwen3-235b --precision fp8")["fits"][0];
    assert_planted(fit);
    assert_near(&fit["tbps"], 3.0 * 4096.0 * 1536.0 / 4e6, 1e-3);
    assert_near(&fit["r_star_formula"], 206.1, 1e-3);
    folder.rejects("fit table.csv", "--gpu");
    insta::assert_snapshot!(folder.text("fit table.csv --gpu b200"));
}

#[test]
fn a_config_among_the_files_is_the_model() {
    let folder = Folder::with("table.csv", plain_table());
    folder
        .write("m.json", r#"{"num_experts": 96, "top_k_experts": 2, "hidden_size": 4096, "intermediate_size": 2048}"#);
    assert_eq!(folder.json("fit m.json table.csv --gpu b200")["fits"][0]["shape"], "4096x2048");
    folder.rejects("fit m.json", "96 experts, top 2, hidden 4096");
}

#[test]
fn spreadsheet_dialects_give_the_same_points() {
    let table = plain_table();
    let utf16: Vec<_> = format!("\u{feff}{table}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let dialects = [
        format!("\u{feff}{}", table.replace('\n', "\r\n")),
        table.replace('\n', "\r"),
        table.replace(',', "\t"),
        format!("```csv\n\x1b[1m{table}\x1b[0m```\n"),
        table.replace(',', ";").replace('.', ","),
        table.replace(',', " , ").replace("rows_per_expert", "Rows per expert").replace("time_us", "Time (µs)"),
        table.replace(',', ";"),
        table.replacen('\n', "\nrows,,(µs)\n", 1),
        format!("note,{}Total,24573,2184,90000\n", table.replace('\n', "\n\"16,64\",").trim_end_matches("\"16,64\",")),
        format!("Timings, by experts\n\n{}# the end\n", table.replace('\n', "\n,,\n\n")),
        format!(
            "note,experts,time_us,rows_per_expert\n{}",
            planted_lines(|r, e, t| format!("\"a, b\",{e},{t:.4},{r}"))
        ),
    ];
    let points = |content: &[u8]| fit(content, "--gpu b200")["curves"][0]["points"].clone();
    for dialect in dialects.iter().map(String::as_bytes).chain([&utf16[..]]) {
        assert_eq!(points(dialect), points(table.as_bytes()), "{}", String::from_utf8_lossy(dialect));
    }
}

#[test]
fn a_table_in_another_encoding_is_refused_with_the_way_to_save_it() {
    let table = plain_table().replace('\n', ",caf?\n").replacen("caf?", "kernel", 1);
    let windows_1252 = Vec::from_iter(table.bytes().map(|byte| if byte == b'?' { 0xe9 } else { byte }));
    Folder::with("table", windows_1252).rejects("fit table --gpu b200", "line 2 is not UTF-8 text; save it as UTF-8");
    assert_eq!(fit(table.replace('?', "é"), "--gpu b200")["fits"][0]["kernel"], "café");
}

#[test]
fn what_is_unclear_is_rejected_with_its_line() {
    let header = "rows_per_expert,experts,time_us";
    let cases = [
        (format!("{header}\n1,24,9\n\n\"1,024\",24,9\n"), "line 4: `rows_per_expert` is `1,024`"),
        (format!("{}\n1.024;24;9,5\n", header.replace(',', ";")), "decimals or thousands"),
        (format!("{header}\n1,24,9,5\n"), "line 2: the header has 3 cells, and this row 4"),
        (format!("{header}\n1,24\n"), "cut short"),
        (format!("{header}\n1,24,9 ms\n"), "without a unit"),
        (format!("{header}\n1,24,-9\n"), "must be from 0"),
        (format!("{header}\n1,24,\n"), "1 left out: no `time_us`"),
        (format!("{header},time_us\n1,24,9,8\n"), "two columns called `time_us`"),
        ("rows_per_expert,experts,time_ms\n1,24,9\n".into(), "has no `time_us`"),
        ("a,b\n1,2\n".into(), "no columns that rstar knows"),
        ("PAR1 and no more".into(), "cannot read it as Parquet"),
        ("{\"schema\": 1, \"orig".into(), "not a valid result.json"),
        (format!("{header}\n#DIV/0!,24,9\n"), "`#DIV/0!`"),
        (format!("{header}\n1,24,1e13\n"), "line 2: `time_us` is 1e13"),
        (format!("{header}\n1,24,inf\n"), "line 2: `time_us` is inf"),
        (format!("{header}\n1,24,1e-300\n"), "line 2: `time_us` is 1e-300"),
        (format!("{header},precison\n1,24,9,fp8\n"), "did you mean `precision`?"),
        (format!("{header},precision\n1,24,9,fp4fp8\n"), "did you mean `fp4-fp8`?"),
        (format!("{header},kernel,Kernel\n1,24,9,a,b\n"), "two columns called `kernel`"),
        (format!("{}\n1.024;24;950\n", header.replace(',', ";")), "line 2: `rows_per_expert` is `1.024`"),
        (format!("{header}\n,,ms\n1,24,9\n"), "line 2: `time_us` is in us, and this row says `ms`"),
        (format!("{header}\n1,24,\x009\n"), "line 2 holds a zero byte"),
        (header.into(), "a header and nothing below it"),
        (String::new(), "empty"),
    ];
    for (content, cause) in cases {
        Folder::with("table", content).rejects("fit table --gpu b200", cause);
    }
}

#[test]
fn a_failed_runs_row_is_left_out_and_pointed_out() {
    let result = fit(plain_table() + "3,24,NaN\n5,24,0\n7,24,\n", "--gpu b200");
    assert_planted(&result["fits"][0]);
    assert_eq!(result["left_out"], json!({"no `time_us`": 2, "`time_us` is 0": 1}));
    let notes = result["warnings"].to_string();
    assert!(notes.contains("table, line 41: no `time_us`") && notes.contains("line 42: `time_us` is 0"), "{notes}");
}

#[test]
fn parquet_is_known_by_its_content() {
    assert_planted(&fit(as_parquet(&plain_table()), "--gpu b200")["fits"][0]);
}

fn mixed_table() -> String {
    let starts = [
        "NVIDIA B200,flow,w4a8_mxfp4_mxfp8,5120,2304,1,balanced",
        "NVIDIA B200,flow,w4a8_mxfp4_mxfp8,5120,2304,2,balanced",
        "NVIDIA B200,flow,w4a8_mxfp4_mxfp8,5120,2304,1,power_law_1.2",
        "NVIDIA B200,flow,int8_wo,5120,2304,1,balanced",
        "NVIDIA B200,flow_cutlass,fp8_block,2688,1856,1,balanced",
        "NVIDIA GB200,flow,bfloat16,7168,2048,1,balanced",
    ];
    format!("{MOE_HEADER}\n{}", starts.map(moe_lines).concat())
}

#[test]
fn a_mixed_table_is_split_and_every_row_is_accounted_for() {
    let folder = Folder::with(
        "moe.csv",
        mixed_table().replacen("B200,flow_cutlass", "b200,FLOW_cutlass", 40).replacen(
            "b200,FLOW_cutlass",
            "B200,flow_cutlass",
            9,
        ),
    );
    let result = folder.json("fit moe.csv");
    let [gated, ungated, too_fast] = items(&result["fits"]) else { panic!("{}", result["fits"]) };
    assert_planted(gated);
    // Its two matrices are read at 2.5 TB/s. That is under half of the peak.
    assert_eq!(json!([gated["low_plateau"], ungated["low_plateau"], ungated["r_star"]]), json!([false, true, null]));
    assert_near(&ungated["r_star_upper_bound"], 100.0, 1e-3);
    assert_eq!(result["curves"][number(&ungated["curve"]) as usize]["model"]["matrices"], 2);
    assert_eq!(too_fast["refused"], json!(["faster_than_peak", "fit_above_peak"]));
    assert_eq!(result["left_out"]["precision `int8_wo`, which rstar does not know"], 39);
    insta::assert_snapshot!(folder.text("fit moe.csv"));
}

#[test]
fn filters_choose_curves_and_list_the_choices_when_none_is_left() {
    let folder = Folder::with("moe.csv", mixed_table());
    let cases = [
        ("--precision fp8", json!(["2688x1856"])),
        ("--kernel cutlass", json!(["2688x1856"])),
        ("--kernel flow", json!(["5120x2304", "7168x2048"])),
        ("--shape 5120x2304", json!(["5120x2304"])),
        ("--model deepseek-v4.1-flash", json!(["5120x2304"])),
        ("--gpu b200", json!(["5120x2304", "2688x1856"])),
    ];
    for (flags, shapes) in cases {
        let exit = if shapes[0] == "2688x1856" { 3 } else { 0 };
        let result = folder.json_with_exit(&format!("fit moe.csv {flags}"), exit);
        assert_eq!(items(&result["fits"]).iter().map(|fit| fit["shape"].clone()).collect::<Value>(), shapes, "{flags}");
    }
    folder.rejects("fit moe.csv --precision nvfp4", "--precision bf16, fp4-fp8, fp8");
}

#[test]
fn a_gpu_outside_the_catalogue_gets_no_formula() {
    let table = format!("{MOE_HEADER}\n{}", moe_lines("NVIDIA B200X,flow,w4a8_mxfp4_mxfp8,5120,2304,1,balanced"));
    let result = fit(&table, "");
    assert_planted(&result["fits"][0]);
    assert_eq!(result["fits"][0]["r_star_formula"], Value::Null);
    assert!(result["warnings"].to_string().contains("the nearest name is `b200`"), "{}", result["warnings"]);
    assert_near(&fit(&table, "--gpu b200")["fits"][0]["r_star_formula"], 149.4, 1e-3);
}

#[test]
fn fused_and_dense_tables_count_their_rows_in_their_own_way() {
    let fused = &fit(fused_table(), "")["fits"][0];
    assert_planted(fused);
    assert_eq!(fused["scope"], "fused");

    let line = |power| format!("fp8,{},4096,4096,{}\n", 1 << power, 0.004 * (f64::from(1 << power) / 100.0).hypot(1.0));
    let folder =
        Folder::with("gemm.csv", format!("gemm_dtype,m,n,k,latency\n{}", (0..13).map(line).collect::<String>()));
    assert_eq!(folder.json_with_exit("fit gemm.csv --gpu b200", 3)["fits"][0]["refused"], json!(["weights_fit_l2"]));
    let dense = &folder.json("fit gemm.csv --gpu b200 --rotated")["fits"][0];
    assert_near(&dense["r_star"], 100.0, 1e-3);
    assert_near(&dense["tbps"], 4096.0 * 4096.0 / 4e6, 1e-3);
    assert_eq!(json!([dense["apparent_only"], dense["ep_min"]]), json!([true, null]));
}

#[test]
fn each_link_table_counts_the_bytes_that_leave_a_gpu() {
    let time = |bytes: f64| 10.0 + bytes / 400e3;
    let by_tokens = |line: &dyn Fn(f64) -> String| (0..14).map(|power| line(2f64.powi(power))).collect::<String>();
    assert_planted_link(&fit(nccl_table(), "")["links"][1], 8);

    let lines = by_tokens(&|tokens| {
        let line = |(op, width): (&str, f64)| {
            format!("alltoall_{op},fp8,{tokens},4096,8,256,4,balanced,{}\n", time(tokens * 3.0 * 4096.0 * width) / 1e3)
        };
        [("dispatch", 1.0), ("combine", 2.0), ("prepare", 0.0)].map(line).concat()
    });
    let header = "op_name,moe_dtype,num_tokens,hidden_size,topk,num_experts,moe_ep_size,distribution,latency";
    let trtllm = fit(format!("{header}\n{lines}"), "");

    let lines = by_tokens(&|tokens| {
        format!("1,4096,{tokens},8,256,{},{}\n", time(tokens * 6.0 * 4240.0), time(tokens * 6.0 * 8192.0))
    });
    let table =
        format!("node_num,hidden_size,num_token,num_topk,num_experts,dispatch_avg_t_us,combine_avg_t_us\n{lines}");
    Folder::with("table", &table).rejects("fit table", "--gpus-per-node");
    for result in [trtllm, fit(&table, "--gpu gb200"), fit(&table, "--gpus-per-node 4")] {
        assert_eq!(items(&result["links"]).len(), 2);
        items(&result["links"]).iter().for_each(|link| assert_planted_link(link, 4));
    }
}

#[test]
fn a_stored_result_fits_to_itself_and_is_not_replaced_unasked() {
    let folder = Folder::with("moe.csv", mixed_table());
    folder.write("links.csv", nccl_table());
    let first = folder.json("fit moe.csv links.csv --out out");
    assert_eq!(folder.json("fit out"), first);
    folder.rejects("fit out --precision fp8 --out out", "--force");
    assert_eq!(folder.json("fit out/result.json"), first);
    folder.run("fit out --precision fp8 --out out --force", 0);
    assert_eq!(items(&folder.json("fit out")["fits"]).len(), 1);
}
