use super::instance::LayerProblem;
use super::symmetric::SymmetricLayout;
use crate::device::cuda::cubin_tests::cuobjdump;
use crate::device::cuda::jit::Compiler;

/// What the host code of DeepGEMM 2.8.2 returns. Before the bar are SMs, ranks, experts, top-k, hidden, intermediate and
/// tokens. After it are the tile, both stores, stages, shared memory, the pull, both rings' rows, two offsets and the size.
const DEEPGEMMS_CHOICES: &str = "\
148 8 384 6 5120 2048 1 | 16 8 8 11 230100 5120 24960 399360 25334144 278520704 422044544
148 8 384 6 7168 3072 128 | 32 16 16 9 214964 7168 19200 307200 25334144 305162624 499804544
148 64 384 6 5120 2048 32 | 64 16 16 9 225204 5120 151680 2426880 32960384 1519385984 1792671104
152 64 384 6 5120 2048 200 | 128 32 32 7 219540 5120 151680 2426880 32960384 1519385984 1792671104
152 16 384 6 5120 2048 800 | 240 24 8 6 229508 5120 42240 675840 26370944 447726464 608945024
148 4 256 8 7168 2048 1024 | 192 32 32 6 228740 7168 38400 614400 24028544 530079104 789601664
148 1 48 6 5120 2048 32768 | 240 24 8 6 228484 5120 48000 768000 30402944 682504064 2855022464
152 72 288 8 8704 1024 4 | 16 8 8 11 227028 4352 432000 6912000 30011264 6131717504 6620288384
4 2 8 2 256 128 16 | 16 8 8 12 228068 256 1920 30720 21317504 22861184 24950144";

fn problem(words: &str) -> LayerProblem {
    let numbers: Vec<u32> = words.split(' ').map(|word| word.parse().unwrap()).collect();
    let [sms, ranks, experts, top_k, hidden, intermediate, tokens] = numbers[..].try_into().unwrap();
    LayerProblem { sms, ranks, experts, top_k, hidden, intermediate, tokens, most_picks: 0 }
}

#[test]
fn the_instance_and_the_buffer_are_those_of_deepgemms_host_code() {
    for (asked, expected) in DEEPGEMMS_CHOICES.lines().map(|line| line.split_once(" | ").unwrap()) {
        let own = problem(asked).instance().unwrap();
        let (layout, [first, second]) = (SymmetricLayout::of(&own), own.store_rows);
        let sizes = [own.stages, own.shared_bytes, own.pull_bytes, own.ring_rows, own.ring_scale_rows];
        let sizes = [own.tile_tokens, first, second].into_iter().chain(sizes).map(u64::from);
        let words = sizes.chain([layout.tokens, layout.ring_scales[1], layout.total]).map(|number| number.to_string());
        assert_eq!(Vec::from_iter(words).join(" "), expected, "{asked}");
    }
}

#[test]
fn a_problem_that_the_template_would_reject_is_refused_with_its_cause() {
    for (asked, cause) in [
        ("146 8 384 6 5120 2048 1", "the SM count must be a multiple of 4, and is 146"),
        ("148 8 128 4 2880 2880 1", "the hidden size must be a multiple of 256, and is 2880"),
        ("148 8 128 8 4096 704 1", "the intermediate size must be a multiple of 128"),
        ("148 8 8 2 4096 14336 1", "at most 4096 intermediate values, not 14336"),
        ("148 96 384 6 5120 2048 1", "at most 72 GPUs, not 96"),
        ("152 72 384 6 5120 2048 1", "72 GPUs do not divide 384 experts"),
        ("148 1 1024 6 5120 2048 1", "at most 512 experts on a GPU"),
        ("148 8 384 6 5376 2048 1", "above 4096 must be a multiple of 512"),
        ("148 8 384 6 16384 2048 1", "no room in shared memory"),
        ("148 8 384 6 5120 2048 262144", "tokens a GPU"),
        ("148 64 512 8 5120 256 131072", "its rings would need"),
    ] {
        let error = problem(asked).instance().unwrap_err();
        assert!(error.contains(cause), "{asked}: {error}");
    }
}

#[test]
fn a_rank_on_one_gpu_has_room_for_an_expert_with_more_rows_than_there_are_tokens() {
    let single_gpu = LayerProblem { most_picks: 2000, ..problem("148 1 4 8 7168 2048 1000") };
    assert_eq!(single_gpu.instance().unwrap().most_tokens, 3840);
}

#[test]
fn the_default_models_largest_tile_compiles_without_spills() {
    let job = problem("152 16 384 6 5120 2048 800").instance().unwrap().job();
    let cubin = Compiler::load().expect("`make test` installs NVRTC").compile(&job).unwrap();
    let sass = cuobjdump(&cubin.image, "--dump-sass");
    // Only the arguments of a timeout's printf are stored on the stack, and nothing is loaded from it.
    assert!(sass.contains("UTCQMMA") && sass.contains("UBLKCP") && !sass.contains("LDL"));
}
