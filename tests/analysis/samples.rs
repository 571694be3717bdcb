//! A sound file of each format that rstar reads, for tests to change.

use std::sync::{Arc, LazyLock};

use parquet::basic::Compression;
use parquet::data_type::DoubleType;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};

use crate::support::{Folder, assert_near, nccl_table, number, plain_table, planted_time};

pub const CONFIG: &str = r#"# A short sweep
[cpu]
expert_size = { hidden = 128, intermediate = 64 }
experts = [1, 2, 4]
rows = [1, 4, 16, 64, 128, 256, 1024]
regimes = ["sustained"]
rounds = 1
heat_ms = 0
settle_ms = 0
point_ms = 1
sample_ms = 0.25
"#;

pub const CATALOGUE: &str = r#"[mine]
name = "NVIDIA X1"
compute_capability = [10, 0]
bf16_tflops = 2000
fp8_tflops = 4000
tbps = 7.5
memory_gb = 180
l2_mb = 126
sms = 148
nvlink_gbps = 900
"#;

pub const MODEL: &str = r#"{
  "model_type": "sample",
  "text_config": {
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "hidden_size": 4096,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "hidden_act": "relu2",
    "num_hidden_layers": 12,
    "rope_theta": 10000.5
  }
}
"#;

/// What `rstar fit` stores for the planted curve and link.
pub static IMPORTED_RESULT: LazyLock<Value> = LazyLock::new(|| {
    let folder = Folder::with("curve.csv", plain_table());
    folder.write("links.csv", nccl_table());
    folder.json("fit curve.csv links.csv --gpu b200 --model deepseek-v4.1-flash")
});

/// A real run on the CPU, fitted again with planted times, since its own depend on the machine's load.
pub static RUN_RESULT: LazyLock<Value> = LazyLock::new(|| {
    // Without rotation the weights fit any cache, so the run's own fit is always refused.
    let folder = Folder::with("short.toml", format!("{CONFIG}rotate = false\n"));
    let mut run = folder.json_with_exit("run short.toml --device cpu", 3);
    for point in run["points"].as_array_mut().unwrap() {
        point["time_us"] = json!(planted_time(number(&point["rows_per_expert"]), number(&point["experts"])));
    }
    (run["ceilings"], run["device"]["cache_bytes"]) = (Value::Null, json!(1));
    Folder::with("result.json", run.to_string()).json("fit result.json")
});

/// A CSV of numbers as a Parquet file.
pub fn as_parquet(table: &str) -> Vec<u8> {
    let (header, body) = table.split_once('\n').unwrap();
    let fields: String = header.split(',').map(|name| format!("required double {name}; ")).collect();
    let schema = Arc::new(parse_message_type(&format!("message table {{ {fields} }}")).unwrap());
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties)).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for index in 0..header.split(',').count() {
        let values: Vec<f64> = body.lines().map(|line| line.split(',').nth(index).unwrap().parse().unwrap()).collect();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<DoubleType>().write_batch(&values, None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.into_inner().unwrap()
}

/// An all-to-all of four GPUs on the planted link. `columns` and `cells` are what lies between the type and the time.
pub fn nccl_log(title: &str, columns: &str, cells: &str) -> String {
    let rank = |rank| format!("#  Rank  {rank} Group  0 Pid 7 on node device  {rank} [0000:1b:00] NVIDIA B200\n");
    let line = |power| {
        let size = 2f64.powi(power);
        let time = 10.0 + 0.75 * size / 400e3;
        let (algbw, busbw) = (size / time / 1e3, 0.75 * size / time / 1e3);
        format!("{size} {} float {cells} {time:.2} {algbw:.2} {busbw:.2} 0 1.00 0.00 0.00 N/A\n", size / 16.0)
    };
    let (ranks, lines): (String, String) = ((0..4).map(rank).collect(), (10..30).map(line).collect());
    let header = format!("# size count type {columns} time algbw busbw #wrong time algbw busbw #wrong");
    format!(
        "{title}\n# Using devices\n{ranks}node:7:7 [0] NCCL INFO Connected\n{header}\n{lines}# Avg bus bandwidth : 9\n"
    )
}

pub fn current_nccl_log() -> String {
    nccl_log("# Collective test starting: alltoall_perf", "redop root", "none -1")
}

#[track_caller]
pub fn assert_planted_link(link: &Value, gpus: u32) {
    assert_near(&link["alpha_us"], 10.0, 1e-3);
    assert_near(&link["beta_gbps"], 400.0, 1e-3);
    assert_eq!(link["gpus"], gpus);
}
