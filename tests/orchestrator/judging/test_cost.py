"""Step times against closed forms, and search=cheapest against the grid."""

import random
from dataclasses import replace

import pytest

from orchestrator.config.loading import load_check
from orchestrator.definitions import Forecast, Gpu, Machine, Sweep, Trial
from orchestrator.errors import InputError
from orchestrator.judging.cheapest import standing_of
from orchestrator.judging.cost.step_time import Efficiencies, expected_error, step_seconds
from orchestrator.judging.recommendations import recommend
from orchestrator.judging.result import Result
from orchestrator.judging.verdicts import Judgement
from orchestrator.reports.html import render
from orchestrator.reports.table import as_table
from orchestrator.workers.schema.records import Fault, Measurements, Outlook
from orchestrator.workers.schema.spec import Spec, Train, Wrap
from orchestrator.workers.schema.workload import Collective, Phase, Product, Workload

GPU = Gpu("ideal", 10**10, {"fp32": 10, "tf32": 50, "bf16": 100}, 1000, link=100, network=5)
IDEAL = Efficiencies(1, 1, 1, 1, overlap=60, jitter=0, launch_seconds=1e-5, compiled_traffic=0.5)


def seconds(forward, precision="fp32", ranks=1, **others):
    workload = Workload(forward, Phase(), Phase(), **others)
    return step_seconds(workload, Spec("m", precision, world_size=ranks), GPU, IDEAL)


@pytest.mark.parametrize(
    ("precision", "dtype", "rate"),
    [("fp32", "float32", 10e12), ("tf32", "float32", 50e12), ("bf16-mixed", "bfloat16", 100e12)],
)
def test_a_large_product_runs_at_its_formats_rate(precision, dtype, rate):
    phase = Phase([Product("layer", "linear", dtype, 1e5, 1e5, 1e5)])
    assert seconds(phase, precision, micro_batches=3) == pytest.approx(3 * 2e15 / rate, rel=0.01)


def test_a_step_takes_the_longest_of_launching_computing_and_communicating():
    gather = Collective("all_gather", 8e9, 8)
    assert seconds(Phase(moved_bytes=1e9, launches=1000)) == pytest.approx(0.01)
    assert seconds(Phase(moved_bytes=1e12, collectives=[gather]), ranks=8) == pytest.approx(1)
    assert seconds(Phase(moved_bytes=1e9, collectives=[gather]), ranks=8) == pytest.approx(0.07, rel=0.01)
    across = replace(gather, ranks=16)  # through eight network cards of 5 GB/s
    assert seconds(Phase(collectives=[across]), ranks=16) == pytest.approx(7.5 / 40, rel=0.01)


def test_a_gpu_implies_its_memory_and_a_file_may_describe_one(tmp_path):
    h100 = load_check("clip", ["gpu=H100"])
    assert (h100.memory, load_check("clip", ["gpu=h100", "memory=20GB"]).memory) == (81559 * 2**20, 20e9)
    (tmp_path / "mine.yaml").write_text("memory: 16GB\ntflops: {fp32: 8, fp16: 65}\nbandwidth: 300\n")
    mine = load_check("clip", [f"gpu={tmp_path}/mine.yaml"]).gpu
    assert (mine.memory, mine.tflops) == (16e9, {"fp32": 8, "fp16": 65})
    assert expected_error(mine) > expected_error(h100.gpu)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("gpu=h1000", "h100"),
        ("gpu=h100,h200", "cannot be an axis"),
        ("gpu_hour_price=2", "needs a gpu"),
        ("wrap.checkpoint=some", "selective"),
    ],
)
def test_bad_keys_are_refused(override, words):
    with pytest.raises(InputError, match=words):
        load_check("clip", [override])


def test_with_a_gpu_a_cpus_sweep_recommends_the_fewest_gpu_hours(made_up):
    for precision, peak, step in (("fp32", 9e8, 3.0), ("bf16-mixed", 8e8, 1.8), ("bf16-true", 4e8, 2.0)):
        trial = made_up.add(precision, peak=peak)
        spec = replace(trial.spec, train=Train(total_steps=4000))
        made_up.trials[-1] = replace(trial, spec=spec, forecast=Forecast(int(peak), step, 8))
    results = made_up.results(gpu=GPU, gpu_hour_price=3.0)
    best = results.recommended["m"]
    assert best.trial.spec.precision == "bf16-mixed"
    assert (best.metrics["gpu_hours"], best.metrics["gpu_cost"]) == pytest.approx((2, 6))
    assert "by predicted GPU time" in as_table(results)
    assert "Memory against predicted cost" in render(results)


def random_grid(draw, gpu):
    """Costs that often tie, and outcomes of every kind. A first step that overflows does so in every wrap."""
    trials, results = [], {}
    for precision in ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true"):
        overflows = draw.random() < 0.3
        for every in range(4):
            time, peak = draw.choice([None, *range(100, 112)]), draw.randrange(1000, 1400, 7)
            for seed in range(2):
                spec = Spec("m", precision, Wrap(checkpoint=every), seed=seed)
                forecast = Forecast(time and peak, time if gpu else None, 8)
                trials.append(Trial(spec, "m", f"every-{every}", id=str(len(trials)), forecast=forecast))
                verdict = "broken" if overflows else draw.choice(["stable"] * 5 + ["degraded", "error"])
                measured = Measurements(fault=Fault("overflow") if overflows else None)
                outlook = Outlook("overflow", "", "") if draw.random() < 0.1 else None
                metrics = {"peak_bytes": peak * draw.uniform(0.97, 1.03), "final_loss": draw.random()}
                results[trials[-1].id] = Result(
                    trials[-1], measured, Judgement(verdict, ""), metrics, [], None, outlook
                )
    return Sweep("grid", trials, ".", machine=Machine("cpu"), gpu=gpu), results


@pytest.mark.parametrize("gpu", [GPU, None], ids=["by time", "by memory"])
def test_the_search_recommends_what_the_grid_does_with_the_same_ties(gpu):
    ran = 0
    for seed in range(100):
        sweep, everything = random_grid(random.Random(seed), gpu)
        known = {}
        while (standing := standing_of(sweep, known)).due:
            known |= {trial.id: everything[trial.id] for trial in standing.due}
        assert recommend(sweep, known) == recommend(sweep, everything), seed
        assert set(standing.needless) == set(everything) - set(known)
        ran += len(known)
    assert ran < 0.7 * 100 * 40
