"""Trials on several ranks, beside the same on one."""

from orchestrator.definitions import Trial
from orchestrator.judging.parting import parting_of
from orchestrator.judging.result import Result
from orchestrator.workers.jobs.dispatch import run_job
from orchestrator.workers.schema.messages import Job
from tests.conftest import REGRESSION


def parting(*runs):
    return parting_of(*(Result(Trial(spec, "", ""), measured, None, {}, []) for spec, measured in runs))


def test_two_ranks_differ_from_one_by_rounding_alone_which_hides_no_change(tmp_path, make_spec, run_on_ranks):
    recipe, edited = tmp_path / "model.py", tmp_path / "edited.py"
    recipe.write_text(REGRESSION)
    edited.write_text(REGRESSION.replace("GELU()", "GELU('tanh')"))
    alone, other = ((spec, run_job(Job(spec))) for spec in (make_spec(recipe), make_spec(edited)))
    for preset in ("ddp", "fsdp"):
        spec = make_spec(recipe, preset=preset)
        spread = spec, run_on_ranks(spec)
        same, changed = parting(alone, spread), parting(other, spread)
        assert (same.first, same.steps, same.unseen) == (None, 3, [])
        assert (changed.first.step, changed.first.what, changed.first.module) == (0, "forward", "1")
