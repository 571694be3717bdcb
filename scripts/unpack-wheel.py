#!/usr/bin/env python3
"""Takes the rstar binary out of the newest wheel in a folder. Usage: scripts/unpack-wheel.py FOLDER OUTPUT"""

import sys
import zipfile
from pathlib import Path


def main(folder: Path, output: Path) -> None:
    with zipfile.ZipFile(max(folder.glob("moe_rstar-*.whl"), key=lambda path: path.stat().st_mtime)) as wheel:
        [binary] = [name for name in wheel.namelist() if name.endswith("/scripts/rstar")]
        # A binary that is running cannot be written to, but it can be replaced.
        output.unlink(missing_ok=True)
        output.write_bytes(wheel.read(binary))
    output.chmod(0o755)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
