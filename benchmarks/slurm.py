"""Runs examples/cluster/slurm.sbatch on a real Slurm of two nodes, and requeues the job half way.

    apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
    python benchmarks/slurm.py

It needs root. The daemons get a temporary folder and a network with nothing but loopback, and end with it.
Exits 1 unless the job resumes, keeps what was finished, and ends with the losses of an undisturbed sweep.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import orchestrator
from orchestrator.store import Store

EXAMPLE = Path(__file__).parent.parent.absolute() / "examples/cluster/slurm.sbatch"
NODES = {"first": "127.0.0.2", "second": "127.0.0.3"}
PATIENCE = 600  # seconds
SLURM = """
ClusterName=orchestrate
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# Its steps wait, so that trials are under way when the job is requeued.
RECIPE = """
import time
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.GELU(), nn.Linear(32, 1))

def batches():
    while True:
        yield torch.randn(16, 8)

def loss(model, x):
    time.sleep(0.1)
    return nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
"""
CONFIG = """
sweep: {recipe: [model.py], precision: [fp32, bf16-mixed, fp16-mixed], wrap: [none, fsdp]}
train: {steps: 60, checkpoint_every: 10}
"""


def run(*words: str) -> str:
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited in vain for {what}.")
        time.sleep(0.2)


@contextmanager
def daemon(log: Path, *words: str) -> Iterator[None]:
    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def slurm(folder: Path) -> Iterator[None]:
    nodes = ""
    for port, (name, address) in enumerate(NODES.items(), 6820):
        run("ip", "address", "add", f"{address}/8", "dev", "lo")
        nodes += f"NodeName={name} NodeAddr={address} Port={port} CPUs=1\n"
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(nodes + SLURM.format(host=host, folder=folder))
    run("mungekey", "--create", f"--keyfile={folder}/key")
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as daemons:
        munged = ("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        daemons.enter_context(daemon(folder / "munged.log", *munged))
        wait_until((folder / "munge").exists, "munged")
        daemons.enter_context(daemon(folder / "slurmctld.log", "slurmctld", "-D"))
        for name in NODES:
            daemons.enter_context(daemon(folder / f"{name}.log", "slurmd", "-D", "-N", name))
        wait_until(lambda: run("sinfo", "-h", "-o", "%D %T") == f"{len(NODES)} idle", "the nodes")
        try:
            yield
        finally:
            run("scancel", "--me")
            wait_until(lambda: not run("squeue", "-h"), "the job's end")


def requeued(out: Path, trials: int) -> dict[Path, bytes]:
    """Runs the job, and returns the results that it had when it was requeued."""
    job = run(
        "sbatch",
        "--parsable",
        "--cpus-per-task=1",
        "--output=job.log",
        str(EXAMPLE),
        "sweep.yaml",
        "--out",
        str(out),
    )

    def state() -> str:
        return run("squeue", "-h", "--states=all", f"--jobs={job}", "-o", "%T")

    def has_ended() -> bool:
        return state() not in ("PENDING", "RUNNING", "COMPLETING")

    def is_half_way() -> bool:
        done = {file.stem for file in out.glob("trials/*.json")}
        return len(done) >= trials / 2 and bool(
            {file.parent.name for file in out.glob("checkpoints/*/*.pt")} - done
        )

    wait_until(lambda: is_half_way() or has_ended(), "half of the trials")
    finished = {file: file.read_bytes() for file in out.glob("trials/*.json")}
    if not has_ended():
        run("scontrol", "requeue", job)
        wait_until(has_ended, "the requeued job")
    if state() != "COMPLETED" or "Restarts=1" not in run("scontrol", "show", "job", job):
        sys.exit(
            f"The job is {state()}, and was to complete on its second start.\n{Path('job.log').read_text()}"
        )
    return finished


def main() -> int:
    if os.geteuid() or not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        sys.exit(__doc__)
    if "--inside" not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside"])
    run("ip", "link", "set", "lo", "up")
    with tempfile.TemporaryDirectory(prefix="slurm") as name:
        folder = Path(name)
        os.chdir(folder)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
        os.environ.update(HOME=name, RAY_TMPDIR=name, SLURM_CONF=f"{name}/slurm.conf", OMP_NUM_THREADS="1")
        Path("model.py").write_text(RECIPE)
        Path("sweep.yaml").write_text(CONFIG)
        undisturbed = {trial.id: trial for trial in orchestrator.sweep("sweep.yaml", out="plain").trials}
        with slurm(folder):
            finished = requeued(folder / "out", len(undisturbed))
            version = run("sinfo", "--version")
        trials, store = orchestrator.load("out").trials, Store(folder / "out")
        kept = sum(file.read_bytes() == content for file, content in finished.items())
        resumed = [step for trial in trials if (step := store.measurements(trial.id).resumed_at)]
        same = sum(
            (t.verdict, t.losses) == (undisturbed[t.id].verdict, undisturbed[t.id].losses) for t in trials
        )
    print(
        f"{version}: requeued after {len(finished)} of {len(undisturbed)} trials, of which {kept} were kept."
    )
    print(f"{len(resumed)} went on from a checkpoint, at steps {resumed}.")
    print(
        f"{same} of {len(undisturbed)} have the verdict and, bit for bit, the losses of an undisturbed sweep."
    )
    return int(not (kept == len(finished) and resumed and same == len(undisturbed)))


if __name__ == "__main__":
    sys.exit(main())
