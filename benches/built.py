"""The release binary, and the GEMM kernels that were compiled into it."""

import json
import os
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
RSTAR = TARGET / "release/rstar"


@dataclass(frozen=True)
class Tile:
    name: str
    tokens: int
    columns: int
    cluster: int
    stages: int
    weight_bytes_in_flight: int


def rstar(*arguments: str) -> str:
    return subprocess.run([RSTAR, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


@cache
def built_in() -> list[dict[str, Any]]:
    return list(json.loads(rstar("doctor", "--device", "cpu", "--json"))["built_in"])


def tiles(kernel: str, target: str, precision: str) -> list[Tile]:
    """From the smallest up."""
    [found] = [
        one for one in built_in() if (one["kernel"], one["target"], one["precision"]) == (kernel, target, precision)
    ]
    listed = []
    for tile in found["tiles"]:
        tokens, columns = map(int, re.findall(r"\d+", tile["name"]))
        listed.append(
            Tile(tile["name"], tokens, columns, tile["cluster"], tile["stages"], tile["weight_bytes_in_flight"])
        )
    return listed


@cache
def cubins() -> dict[str, Path]:
    """By entry name. The build's cache also keeps older builds of a kernel, which are not in the binary."""
    binary = RSTAR.read_bytes()
    current = [own.with_suffix("") for own in TARGET.glob("cubins/*/kernel.cubin.zst") if own.read_bytes() in binary]
    return {re.findall(r"\.entry (\w+)", cubin.with_suffix(".ptx").read_text())[0]: cubin for cubin in current}


def cuobjdump(flag: str, cubin: Path) -> str:
    tools = ROOT / ".toolchain/disassembler"
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    command = [str(tools / "cuobjdump"), flag, str(cubin)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
