"""Measures report.html for a large sweep: its size, the time to write it, and the time to open it.

    python benchmarks/report.py SWEEP_DIR [--trials 1000] [--screenshot large.png]

The large sweep is made of copies of SWEEP_DIR's trials, spread over seeds and learning rates, so
its figures mean nothing. Exits 1 if up to 1,000 trials take 15 MB, or 3 s to open.
"""

import argparse
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from orchestrator.judging.results import Results
from orchestrator.reports.html import render
from orchestrator.store import Store

MOST_BYTES, MOST_SECONDS, AT_TRIALS = 15e6, 3.0, 1000
SEEDS = 2
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def enlarged(source: Store, folder: Path, size: int) -> None:
    sweep, store, trials = source.sweep(), Store(folder), []
    copies = ((copy, trial) for copy in count() for trial in sweep.trials)
    for copy, trial in islice(copies, size):
        made = replace(
            trial,
            spec=replace(trial.spec, seed=copy % SEEDS),
            settings=trial.settings | {"train.lr": (1 + copy // SEEDS) / 1e4},
            id=f"{copy:04x}{trial.id}",
            twin=trial.twin and f"{copy:04x}{trial.twin}",
        )
        trials.append(made)
        if measured := source.measurements(trial.id):
            store.save(made, measured)
        for number, replica in enumerate(source.replicas(trial.id), 1):
            store.save(replace(made, spec=replace(made.spec, replica=number)), replica)
        if fix := source.fix(trial.id):
            store.save_fix(made.id, fix)
    store.save_sweep(replace(sweep, trials=trials))


def seconds_to_open(page_file: Path, screenshot: Path | None) -> tuple[float, float]:
    """Until the first trial and the first memory chart are drawn: wall time, and the page's CPU time."""
    seconds, busy = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for _ in range(3):
            page = browser.new_page(viewport={"width": 1500, "height": 1000})
            page.set_default_timeout(0)
            devtools = page.context.new_cdp_session(page)
            devtools.send("Performance.enable")
            start = time.perf_counter()
            page.goto(page_file.as_uri())
            page.wait_for_selector("#trial h2")
            page.wait_for_selector("#tradeoffs svg")
            seconds.append(time.perf_counter() - start)
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            busy += [metric["value"] for metric in metrics if metric["name"] == "ProcessTime"]
            if screenshot:
                page.screenshot(path=screenshot, full_page=True)
            page.close()
    return median(seconds), median(busy)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=AT_TRIALS)
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        enlarged(Store(arguments.folder), Path(scratch), arguments.trials)
        start = time.process_time()
        results = Results(Store(Path(scratch)))
        judged = time.process_time()
        page = render(results).encode()
        rendered = time.process_time()
        (page_file := Path(scratch, "report.html")).write_bytes(page)
        opening, busy = seconds_to_open(page_file, arguments.screenshot)
    print(f"{arguments.trials:,} trials: {len(page) / 1e6:.1f} MB, opens in {opening:.2f} s")
    print(f"CPU: {judged - start:.2f} s to judge, {rendered - judged:.2f} s to render, {busy:.2f} s to open")
    return int(arguments.trials <= AT_TRIALS and (len(page) >= MOST_BYTES or opening >= MOST_SECONDS))


if __name__ == "__main__":
    sys.exit(main())
