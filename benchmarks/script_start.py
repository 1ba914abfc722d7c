"""`check script:` on a script that takes long to start, beside one start-up plus the same check without it.

python benchmarks/script_start.py [SECONDS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 1.5
SCRIPT = """
import sys, time, torch
time.sleep(float(sys.argv[1]))
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(1000):
    x = torch.randn(32, 16)
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def seconds_to_check(start_up: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        command = [sys.executable, "-m", "orchestrator", "check", "script:train.py", "--", str(start_up)]
        started = time.monotonic()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.monotonic() - started


if __name__ == "__main__":
    start_up = float(sys.argv[1]) if sys.argv[1:] else 20.0
    trials, whole = seconds_to_check(0), seconds_to_check(start_up)
    ratio = whole / (start_up + trials)
    print(f"{whole:.1f} s, for a start-up of {start_up:g} s and trials of {trials:.1f} s: {ratio:.2f} times")
    sys.exit(ratio >= TARGET)
