import random
import subprocess
import sys
from itertools import pairwise

import pytest

from orchestrator.config.identity import measuring_version
from orchestrator.definitions import Trial
from orchestrator.store import Store
from orchestrator.submission import contents
from orchestrator.submission.transcript import Reader, lines_of
from orchestrator.workers.schema.records import Measurements
from orchestrator.workers.schema.spec import Spec

RECORDS = [
    {"text": text} for text in ("", "né\n\r@orchestrate 0 1/1 x", random.Random(0).randbytes(10**6).hex())
]
LINES = [
    line for number, record in enumerate(RECORDS) for line in (*lines_of(number, record), f"line {number}\n")
]


@pytest.mark.parametrize("seed", range(3))
def test_records_survive_any_chunking_and_a_second_reading(seed):
    log, chance, reader = "".join(LINES), random.Random(seed), Reader()
    found = list(reader.read(log[: chance.randrange(len(log))]))
    reader.rewind()
    cuts = [0, *sorted(chance.sample(range(len(log)), 50)), len(log)]
    for start, end in pairwise(cuts):
        found += reader.read(log[start:end])
    assert found == [item for number, record in enumerate(RECORDS) for item in (record, f"line {number}")]
    assert not reader.has_gaps


def test_no_line_is_too_long_for_a_websocket_message():
    assert sum(map(len, LINES)) > 2**20 > max(map(len, LINES))


@pytest.mark.parametrize("damage", [lambda line: "", lambda line: line[:30] + line[31:].swapcase()])
def test_a_lost_or_damaged_line_costs_one_record_and_shows(damage):
    reader = Reader()
    found = list(reader.read("".join([*LINES[:2], damage(LINES[2]), *LINES[3:]])))
    assert [item for item in found if isinstance(item, dict)] == [RECORDS[0], RECORDS[2]]
    assert reader.has_gaps


@pytest.mark.parametrize(
    "name", ["../x.json", "{tmp}/x.json", "trials/../../x.json", "logs/a.log\n", "wandb/x"]
)
def test_a_name_from_a_log_cannot_choose_where_it_is_written(tmp_path, name):
    contents.take(Store(tmp_path / "out"), name.format(tmp=tmp_path), "text")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("status", "replaced"), [("finished", False), ("failed", False), ("error", True)])
def test_an_older_log_replaces_no_result(tmp_path, status, replaced):
    Store(tmp_path).save(
        Trial(Spec("clip"), "clip", "none", id="ab"), Measurements(status, measured_by=measuring_version())
    )
    contents.take(Store(tmp_path), "trials/ab.json", "other")
    assert ((tmp_path / "trials/ab.json").read_text() == "other") == replaced


def test_the_job_imports_no_library_that_only_the_client_needs():
    modules = "orchestrator.submission.job, orchestrator.scheduling.on_ray.cluster"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True
    )
    assert not {"hydra", "omegaconf", "rich", "wandb", "jinja2", "torch"} & set(loaded.split())


def test_a_cluster_with_an_old_python_is_named_before_anything_is_imported():
    script = "import runpy, sys; sys.version_info = (3, 10); runpy.run_module('orchestrator.submission')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("and Orchestrate needs 3.11 or later.\n")
