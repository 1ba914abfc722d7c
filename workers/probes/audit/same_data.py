"""Whether several ranks, or several of a loader's workers, deliver the same rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from ...runtime.conduct import Loader
from ...runtime.tensors import hashes_of_rows, is_sharded
from ...schema import thresholds
from ...schema.records import Finding
from ...schema.vocabulary import Mistake, Phase
from ...watch.probe import Unseen
from ...watch.watch import Watch
from . import Audit

Hashes = tuple[int, ...]  # of rows
Batch = list[tuple[int, Hashes]]  # each tensor's size and rows

_FEW_RANKS = 8  # more of them may draw much of a small data set in each step
_STEPS = 4  # in which ranks are compared
_LAST_STEP = 128  # after which a new epoch's loader tells nothing new


class SameData(Audit):
    check, phase = Mistake.SAME_DATA, Phase.FORWARD

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        # For each step and rank: the weights' hash, and the batch.
        self._steps: list[list[tuple[int, Batch]]] = []

    def applies(self) -> bool:
        return super().applies() and (self.subject.spec.world_size > 1 or bool(self.conduct.loaders))

    def is_due(self) -> bool:
        return super().is_due() and (self.watch.step < _LAST_STEP or len(self._steps) < _STEPS)

    def examine(self) -> Iterator[Finding]:
        of_ranks = list(self._of_ranks()) if self.subject.spec.world_size > 1 else []
        of_workers = [finding for loader in self.conduct.loaders for finding in self._of_workers(loader)]
        if not of_workers and self.subject.ranks.size < self.subject.spec.world_size and not self._steps:
            raise Unseen("Not every rank is watched, so their batches cannot be compared.")
        yield from of_ranks + of_workers

    def _of_ranks(self) -> Iterator[Finding]:
        subject = self.subject
        if len(self._steps) >= _STEPS or subject.ranks.size == 1 or self.conduct.shared:
            return
        tensors = [
            t for piece in subject.rerun.pieces(self.watch.batch, self.watch.step) for t in piece.tensors
        ]
        batch = [(tensor.numel(), tuple(hashes_of_rows(tensor))) for tensor in tensors if not tensor.is_meta]
        self._steps.append(subject.ranks.gather((self._weights_hash(), batch)))
        if len(self._steps) < _STEPS:
            return
        alike = defaultdict(list)
        for steps in zip(*self._steps, strict=True):
            alike[steps[0][0]].append(_data_of([batch for _, batch in steps]))
        repeating = max(map(_repeating, alike.values()))
        # Ranks that split a model's layers among them do take the same rows.
        shards_data = any(hasattr(module, "_get_fsdp_state") for module in subject.names)
        if repeating > 1 and (
            not subject.parallel.sharded or (shards_data and repeating == subject.ranks.size)
        ):
            yield self.finding(
                f"{repeating} of {subject.ranks.size} ranks got rows that another rank had too, in each of "
                f"{_STEPS} steps. They compute the same gradients, so the batch is smaller than the hardware "
                "that it takes.",
                "Give each rank its own part of the data, as a DistributedSampler does, or its own seed.",
                self.conduct.forward_line,
            )

    def _weights_hash(self) -> int:
        """Ranks with weights of their own, as in an ensemble, may share their rows."""
        weights = list(self.subject.parallel.parameters.values())
        is_whole = not any(is_sharded(w) or getattr(w, "_fsdp_flattened", False) for w in weights)
        return (
            hash(tuple(row for w in weights[:: len(weights) // 8 + 1] for row in hashes_of_rows(w)))
            if is_whole
            else 0
        )

    def _of_workers(self, loader: Loader) -> Iterator[Finding]:
        # Indices may come round again by right, so of a data set that takes them only the start counts.
        batches = loader.batches if loader.is_a_stream else loader.batches[: 2 * loader.workers]
        is_trained_on = len({batch.after_passes for batch in batches}) > 1
        if not is_trained_on or len(batches) < 2 * loader.workers:
            return
        rows = [(batch.worker, row) for batch in batches for row in batch.rows]
        within, across = len(rows) - len(set(rows)), len(set(rows)) - len({row for _, row in rows})
        in_step = (
            len({tuple(batch.rows) for batch in batches}) * loader.workers
            <= len(batches) + loader.workers - 1
        )
        in_step &= len({tuple(batch.rows) for batch in batches}) > 1
        if in_step or (
            across >= thresholds.REPEATED_ROWS * len(rows) > 0 and within <= across * thresholds.BY_CHANCE
        ):
            yield self.finding(
                f"The loader's {loader.workers} workers deliver the same rows: {across:,} of the first "
                f"{len(rows):,} had already come from another worker. The run sees each row several times in "
                "a row, and less data than its steps say.",
                "Give each worker its own part, or its own seed, by torch.utils.data.get_worker_info().",
                loader.line,
            )


def _data_of(steps: list[Batch]) -> list[Hashes]:
    """The rows of the largest tensor that changes from step to step. A mask or noise may well be shared."""
    tensors = list(zip(*steps, strict=False))
    changing = [each for each in tensors if len(set(each)) > 1] or tensors
    return [rows for _, rows in max(changing, key=lambda each: each[0][0], default=())]


def _repeating(ranks: list[list[Hashes]]) -> int:
    """How many have, in every step, another's batch or many of the others' rows."""
    repeats = [len(steps) == _STEPS for steps in ranks]
    for step in zip(*ranks, strict=False):
        batches, rows = Counter(step), Counter(row for batch in step for row in set(batch))
        for rank, batch in enumerate(step):
            shared = sum(rows[row] > 1 for row in batch) if len(set(batch)) == len(batch) else 0
            is_by_chance = len(ranks) > _FEW_RANKS or shared < thresholds.SHARED_ROWS * len(batch)
            repeats[rank] &= bool(batch) and (batches[batch] > 1 or not is_by_chance)
    return sum(repeats)
