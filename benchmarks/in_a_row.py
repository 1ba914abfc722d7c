"""Whether every one of many short sweeps on a private Ray prints its table and writes its report.

    python benchmarks/in_a_row.py [--sweeps 200] [--busy 2]

`--busy` processes spin beside them. Exits 1 if any sweep lacks either, or leaves a process behind.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.conftest import Shell

GRID = "sweep: {recipe: [model.py], precision: [fp32, bf16-mixed]}\ntrain: {steps: 3}"


def what_went_wrong(shell: Shell) -> str:
    command = shell.start("sweep", "grid.yaml", "--out", "out", "--address", "local")
    table, progress = command.communicate(timeout=900)
    report = shell.folder / "out" / "report.html"
    if command.returncode or table.count("stable (3)") != 2:
        return f"exit code {command.returncode}\n{table}{progress}"
    if not report.exists() or "</html>" not in report.read_text():
        return f"no report\n{progress}"
    shell.wait_until(lambda: not shell.processes(), 30)
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=200)
    parser.add_argument("--busy", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    failures, loads = 0, []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Shell(Path(folder))) as shell,
        ExitStack() as spinning,
    ):
        for _ in range(arguments.busy):
            spinning.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        shell.recipe()
        shell.write("grid.yaml", GRID)
        for number in range(1, arguments.sweeps + 1):
            trouble = what_went_wrong(shell)
            failures += bool(trouble)
            loads.append(os.getloadavg()[0])
            print(f"{number:4}  load {loads[-1]:4.1f}  {trouble or 'table and report'}", flush=True)
            shutil.rmtree(shell.folder / "out", ignore_errors=True)
    whole = arguments.sweeps - failures
    print(f"{whole} of {arguments.sweeps} reported, at a mean load of {sum(loads) / len(loads):.1f}.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
