"""The scheduler's decisions over simulated time, with stand-ins for the nodes and their attempts."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from orchestrator.definitions import Machine, Resources
from orchestrator.errors import InputError
from orchestrator.scheduling import scheduler
from orchestrator.scheduling.capacity import Capacity, choose_device
from orchestrator.scheduling.work import Ended, Outcome, Started, Work, no_reply
from orchestrator.workers.schema.records import Measurements
from orchestrator.workers.schema.spec import Spec

TRIAL_SECONDS = 10


@pytest.fixture
def simulate(monkeypatch):
    """Returns each update with its time, and checks that the cluster is never overbooked."""

    def run(cpus, sizes, outcome=Outcome(Measurements())):  # noqa: B008
        clock, busy = SimpleNamespace(now=0.0), set()

        class Attempt(scheduler.Attempt):
            def outcome(self):
                return outcome if clock.now >= self.created + TRIAL_SECONDS else None

            def close(self):
                busy.remove(self)

        class Nodes(scheduler.Nodes):
            patience = 60

            def capacity(self):
                return Capacity(Machine(), Resources(), [{"CPU": count} for count in cpus])

            def start(self, work, per_node):
                busy.add(attempt := Attempt(work))
                assert sum(attempt.work.ranks for attempt in busy) <= sum(cpus)
                return attempt

            def wait(self, seconds):
                return []

        monkeypatch.setattr(
            scheduler, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda _: None)
        )
        deciding = scheduler.Scheduler(Nodes(), Resources())
        for ranks in sizes:
            deciding.add(Work(Spec("clip", world_size=ranks)))
        updates = []
        for update in deciding.run():
            updates += [(clock.now, update)] * (update is not None)
            clock.now += update is None
        return updates

    return run


@pytest.mark.parametrize("cpus", [[1, 1], [4, 4], [2, 2, 1]])
def test_neither_small_nor_large_trials_wait_for_all_of_the_others(simulate, cpus):
    large = sum(cpus) // 2 * 2
    updates = simulate(cpus, [1] * 400 + [large] * 40)
    for ranks in (1, large):
        starts = [0, *(time for time, u in updates if isinstance(u, Started) and u.work.ranks == ranks)]
        assert max(later - earlier for earlier, later in pairwise(starts)) <= 60
    ideal = (400 + 40 * large) * TRIAL_SECONDS / sum(cpus)
    assert updates[-1][0] <= 1.1 * ideal


def test_a_lost_trial_is_tried_three_times_and_a_failed_one_once(simulate):
    for outcome, tries in ((no_reply("gone", lost=True), 3), (Outcome(Measurements("failed")), 1)):
        assert [type(update) for _, update in simulate([1], [1], outcome)] == [Started] * tries + [Ended]


def test_the_last_try_of_a_lost_trial_runs_alone(simulate):
    starts = [
        (time, u.work) for time, u in simulate([4], [1] * 3, no_reply("", lost=True)) if type(u) is Started
    ]
    assert [time // TRIAL_SECONDS for time, _ in starts] == [0, 0, 0, 1, 1, 1, 2, 3, 4]
    assert len({work for _, work in starts[-3:]}) == 3


def test_a_trial_that_no_longer_fits_ends_with_the_numbers_and_holds_up_no_other(simulate):
    ended = {u.work.ranks: (time, u.outcome) for time, u in simulate([1], [2, 1]) if isinstance(u, Ended)}
    assert ended[1][0] == TRIAL_SECONDS
    assert "needs 2 CPUs, but the cluster's one node has 1 CPUs. It waited 60 s" in ended[2][1].reply.reason


def test_a_sweep_keeps_to_one_kind_of_gpu():
    nodes = [
        {"CPU": 8, "GPU": 2, "accelerator_type:T4": 1},
        *[{"CPU": 8, "GPU": 4, "accelerator_type:A100": 1}] * 2,
    ]
    capacity = Capacity(Machine(*choose_device("auto", Resources(), nodes)), Resources(), nodes)
    assert (capacity.slots, capacity.ranks_per_node(8), capacity.ranks_per_node(10)) == (8, 4, None)
    assert capacity.demand(4).keys() == {"CPU", "GPU", "accelerator_type:A100"}
    with pytest.raises(InputError, match="there are 2 T4, 8 A100"):
        choose_device("cuda", Resources(accelerator="H100"), nodes)
