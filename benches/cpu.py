#!/usr/bin/env python3
"""Runs the CPU device five times in a row, and exits with 1 if a run misses a goal. Run it on an idle machine."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).resolve().parent.parent / "target"))
RUNS = 5
LONGEST_S = 40
LARGEST_RESIDUAL = 0.05
LEAST_READ_SHARE = 0.85
LEAST_FMA_SHARE = 0.80


def meets_goals() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        command = [str(TARGET / "release/rstar"), "run", "--device", "cpu", "--json", "--out", folder]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.monotonic() - started
    if done.returncode not in (0, 3):
        sys.exit(done.stderr)
    result = json.loads(done.stdout)
    fit, ceilings = result["fits"][0], result["ceilings"]
    if fit["r_star"] is None:
        print(f"refused: {', '.join(fit['refused'])}")
        return False

    # Points are in order of expert count, then of rows.
    last = result["points"][-1]
    first = next(point for point in result["points"] if point["experts"] == last["experts"])
    weights = last["experts"] * sum(gemm["shape"]["n"] * gemm["shape"]["k"] for gemm in last["gemms"])
    read = 4 * weights / first["time_us"] / 1e6 / ceilings["tbps"]
    fma = 2 * weights * last["rows_per_expert"] / last["time_us"] / 1e6 / ceilings["tflops"]
    residual = fit["details"]["residual_median"]
    print(
        f"r* {fit['r_star']:.1f} (formula {fit['r_star_formula']:.1f}), median residual {residual:.1%}, "
        f"read {read:.0%} of {ceilings['tbps'] * 1e3:.1f} GB/s, FMA {fma:.0%} of {ceilings['tflops'] * 1e3:.0f} GFLOP/s, "
        f"{seconds:.0f} s"
    )
    return bool(
        seconds < LONGEST_S and residual < LARGEST_RESIDUAL and read >= LEAST_READ_SHARE and fma >= LEAST_FMA_SHARE
    )


if __name__ == "__main__":
    sys.exit(0 if all([meets_goals() for _ in range(RUNS)]) else 1)
