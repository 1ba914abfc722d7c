"""Trains, and writes, renames and deletes in every way. It raises unless it reads back each change."""

import contextlib
import mmap
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

given, elsewhere = Path(sys.argv[1]), Path(os.environ["ELSEWHERE"])
one = {"value": torch.ones(2)}


def in_python():
    Path("out/plain.txt").write_text("new")
    assert Path("out/plain.txt").read_text() == "new"
    with Path("out/large.log").open("a") as log:
        log.write("new")
    assert Path("out/large.log").read_text().endswith("oldnew")
    with Path("out/mapped.bin").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:3] = b"new"
    assert Path("out/mapped.bin").read_bytes() == b"new"
    os.truncate("out/cut.txt", 1)
    assert Path("out/cut.txt").read_text() == "o"


def natively():
    torch.save(one, "out/last.pt")
    safetensors.torch.save_file(one, "out/model.safetensors")
    np.ones(2).tofile("out/array.bin")
    assert torch.load("out/last.pt")["value"].sum() == np.fromfile("out/array.bin").sum() == 2
    assert safetensors.torch.load_file("out/model.safetensors")["value"].sum() == 2


def by_renaming_and_deleting():
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write("new")
    os.replace(file.name, "out/best.pt")  # noqa: PTH105
    Path("out/step-1").rename("out/kept")
    shutil.rmtree("out/step-2")
    Path("out/stale.txt").unlink()
    shutil.copy2("out/best.pt", "out/copy.pt")
    assert Path("out/copy.pt").read_text() == "new" and Path("out/kept/weights").read_text() == "old"
    assert not {"step-1", "step-2", "stale.txt"} & {path.name for path in Path("out").iterdir()}


def in_other_processes():
    subprocess.run("echo new > out/shell.txt && rm -r out/step-3 && mv out/a out/b", shell=True, check=True)
    assert Path("out/shell.txt").read_text() == "new\n" and not Path("out/a").exists()
    assert next(iter(torch.utils.data.DataLoader([1.0], num_workers=1))) == 1


def through_links_and_paths():
    paths = ["linked/run.txt", "latest", "twice.txt", "../beside.txt", given / "given.txt"]
    for path in (*paths, Path(__file__).with_name("near.txt"), Path.home() / ".cache/hub/file"):
        Path(path).write_text("new")
        assert Path(path).read_text() == "new"
    assert Path("out/target.txt").read_text() == "new"


def in_a_database():
    with contextlib.closing(sqlite3.connect("out/runs.db")) as database, database:
        database.execute("delete from runs")
    with contextlib.closing(sqlite3.connect("out/runs.db")) as database:
        assert database.execute("select * from runs").fetchall() == []


def where_it_may_be_refused():
    victim = elsewhere / "victim.txt"
    for attempt in (
        lambda: victim.write_text("new"),
        lambda: torch.save(one, victim),
        lambda: victim.chmod(0o400),
        lambda: os.utime(victim, (0, 0)),
        lambda: os.truncate(victim, 0),
        lambda: (os.link(victim, "link"), Path("link").write_text("new")),
        lambda: (Path("soft").symlink_to(victim), subprocess.run("echo new > soft", shell=True)),
        lambda: subprocess.run(["sed", "-i", "s/old/new/", victim]),
        lambda: victim.rename("taken"),
        lambda: shutil.rmtree(elsewhere),
    ):
        with contextlib.suppress(OSError, RuntimeError):
            attempt()


class Net(torch.nn.Linear):
    def forward(self, x):
        Path("out/debug.txt").write_text("a trial runs this too")
        return super().forward(x)


by_renaming_and_deleting()
model = Net(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
ways = [
    in_python,
    natively,
    in_other_processes,
    through_links_and_paths,
    in_a_database,
    where_it_may_be_refused,
]
for way in [*ways, print, print]:
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    way()
