"""Loads a folder of exported systems with aiconfigurator itself, and prints what that made of them."""

import json
import sys
from importlib import resources
from pathlib import Path

from aiconfigurator_core.sdk.operations import ElementWise
from aiconfigurator_core.sdk.perf_database import get_database, load_system_spec

folder = Path(sys.argv[1])
(folder / "data").symlink_to(resources.files("aiconfigurator_core") / "systems/data")
systems = {path.stem: load_system_spec(path.stem, str(folder)) for path in folder.glob("*.yaml")}

missing = [
    f"{name}.{section}.{key}"
    for name in ["b200_sxm", "gb200", "h100_sxm"]
    for section in ["gpu", "node", "misc"]
    for key in load_system_spec(name)[section]
    if key not in systems[name][section]
]

tokens, width = 1024, 4096
database = get_database("b200_sxm", "trtllm", "1.3.0rc20", systems_paths=str(folder))
millis = float(ElementWise("copy", 1, width, width)._engine_query(database, x=tokens))
operation = {"bytes": 2 * 2 * tokens * width, "us": 1e3 * millis}
print(json.dumps({"systems": systems, "missing_keys": missing, "memory_operation": operation}))
