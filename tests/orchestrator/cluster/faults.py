"""Kills a part of a running sweep at a seeded moment, and checks that the results are the same for it."""

import json
import random
import time
from dataclasses import dataclass

from tests.orchestrator.cluster.nodes import kill, parent_of, title, wait_until

VICTIMS = ("trial", "supervisor", "actor", "fork server", "node", "driver")
STEPS = 20
_RECIPE = """
import os, time

def build():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1))

def loss(model, batch):
    with open(LEDGER, "a") as ledger:
        print(os.getpid(), file=ledger)
    time.sleep(0.02)
    output = model(batch[0]) * 1e6  # too much for fp16
    return nn.functional.mse_loss(output.float() / 1e6, batch[1].float())
"""
_CONFIG = f"""
sweep:
  recipe: [model.py]
  precision: [fp32, bf16-mixed, fp16-mixed]
  wrap: [none, fsdp]
train: {{steps: {STEPS}, checkpoint_every: 4}}
"""


def findings(report):
    """What must not depend on where or how often a trial ran."""
    assert len({trial["id"] for trial in report["trials"]}) == len(report["trials"])
    return {t["id"]: (t["verdict"], t["fault"] and t["fault"]["kind"], t["losses"]) for t in report["trials"]}


def stored(folder):
    return {
        str(file.relative_to(folder)): json.loads(file.read_bytes())
        for kind in ("trials", "noise")
        for file in folder.glob(f"{kind}/*.json")
    }


@dataclass
class Round:
    kills: list  # each victim, and the number of forward passes before its death
    commands: int  # how often the command was given
    resumed_from_checkpoints: int


class NoRay:
    """Stands in a cluster's place for `--address none`."""

    address, victims = "none", ("trial", "fork server", "driver")

    def __init__(self, shell):
        self._shell, self.environment = shell, {}

    def leftovers(self):
        return [process for process in self._shell.processes() if "fork_server" in title(process)]


class Faults:
    """Needs a cluster of two nodes with one CPU each, or `NoRay`."""

    def __init__(self, cluster, shell):
        self._cluster, self._shell = cluster, shell
        self._ledger = shell.folder / "ledger"  # a line for each forward pass, with its process
        shell.recipe(changes=f"LEDGER = {str(self._ledger)!r}\n{_RECIPE}")
        shell.write("faults.yaml", _CONFIG)
        _, errors = self._start("undisturbed", submit=False).communicate()
        assert "error" not in errors, errors
        self.expected = findings(shell.report("undisturbed"))
        self.undisturbed = stored(shell.folder / "undisturbed")
        self.passes = self._passes()

    def _start(self, out, submit):
        self._ledger.write_text("")
        command, address = ("submit", self._cluster.url) if submit else ("sweep", self._cluster.address)
        words = (command, "faults.yaml", "--out", out, "--address", address)
        return self._shell.start(*words, **self._cluster.environment)

    def _passes(self):
        return [int(pid) for pid in self._ledger.read_text().split()]

    def play(self, seed, victims, submit=False, early=False):
        """The victims die in turn. `early` takes the first while the sweep starts up."""
        chance, out = random.Random(seed), f"round-{seed}"
        folder, kills = self._shell.folder / out, []
        command = self._start(out, submit)
        span = int(0.8 * len(self.passes)) // len(victims)
        for number, victim in enumerate(victims):
            moment = number * span + chance.randint(1, span)
            if early and not number:
                wait_until(lambda: self._cluster.leftovers())
                time.sleep(chance.uniform(0, 2))
            else:
                wait_until(lambda moment=moment: len(self._passes()) >= moment or _fail_if_over(command), 600)
            finished = {name: (folder / name).stat().st_mtime_ns for name in stored(folder)}
            found = wait_until(lambda victim=victim: self._find(victim, command, submit, chance))
            kills.append((victim, len(self._passes())))
            self._kill(victim, found)
        _, errors = command.communicate(timeout=900)
        # Only the driver's death, or a node's before any trial has started, may need the command again.
        commands = 1 + (command.returncode != 0)
        if command.returncode:
            assert "driver" in victims or (early and "node" in victims), errors
            self._require_no_process_left()
            command = self._start(out, submit)
            _, errors = command.communicate(timeout=900)
            assert command.returncode == 0, errors
        assert findings(self._shell.report(out)) == self.expected
        results = stored(folder)
        assert results.keys() == self.undisturbed.keys()
        assert finished == {name: (folder / name).stat().st_mtime_ns for name in finished}, "one ran twice"
        self._require_no_process_left()
        return Round(kills, commands, sum(bool(r["measured"]["resumed_at"]) for r in results.values()))

    def _find(self, victim, command, submit, chance):
        processes = {process.pid: process for process in self._cluster.leftovers()}
        named = {
            word: [process for process in processes.values() if word in title(process)]
            for word in ("ray::run_share", "ray::Host", "fork_server", "orchestrator.submission")
        }
        if victim == "node":
            return self._cluster.nodes[-1].processes()
        if victim == "driver":
            return named["orchestrator.submission"] if submit else [command]
        forks = {process.pid for process in named["fork_server"]}
        candidates = {
            "trial": [process for process in named["fork_server"] if parent_of(process) in forks],
            "fork server": [process for process in named["fork_server"] if parent_of(process) not in forks],
            "supervisor": named["ray::run_share"],
            "actor": named["ray::Host"],
        }[victim]
        return candidates and [chance.choice(candidates)]

    def _kill(self, victim, processes):
        kill(processes)
        if victim == "node":
            self._cluster.nodes[-1].kill()
            self._cluster.add_node()

    def _require_no_process_left(self):
        wait_until(lambda: not self._cluster.leftovers() and not self._shell.processes(), 90)


def _fail_if_over(command):
    assert command.poll() is None, command.communicate()[1]
