"""Whether a prediction sees the target that it is scored on, or later ones."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from ...diagnosis.leaks.cuts import Cuts, Tried, cuts_of
from ...diagnosis.leaks.differences import altered, largest, moved
from ...diagnosis.leaks.passes import Seen
from ...diagnosis.leaks.sequences import content, counts_positions, layouts_of, shift_between, tracks_of
from ...diagnosis.leaks.study import Experiment, Leak, Study, Unclear
from ...schema import thresholds
from ...schema.records import Fault, Finding, Reach
from ...schema.vocabulary import Mistake
from . import LeakProbe, Verdicts, around, reach_of, share

_SO = "So the loss looks better than the model is, and it will fail when it generates."
_MASK = "Hide each position's later ones here: check the mask's diagonal, and that this op is given it."
_UNKNOWN_TARGETS = (
    "Its loss does not show which target each position has. If the model is causal, a recipe can say "
    'so: `def promises(): return {"future": "input_ids"}`.'
)


class Future(LeakProbe):
    check = Mistake.FUTURE

    def examine(self, study: Study) -> Verdicts:
        tried, picked = study.once(cuts_of), []
        for each in tried:
            if found := self._shifted(each) if each.cuts.by > 0 else self._unshifted(each):
                return [found]
        if not tried and (leak := study.leak_in(picked := list(_picked_targets(study)))):
            message = (
                f"Changing a target in the input changes its own prediction by {share(leak.size)}. {_SO}"
            )
            return [self.verdict_on(leak, message, "Hide each target from its own prediction.", lambda: None)]
        if not (tried or picked) and _hides_its_targets(study):
            raise Unclear(_UNKNOWN_TARGETS)
        return [] if tried or picked else None

    def _shifted(self, tried: Tried) -> Finding | Fault | None:
        cuts = tried.cuts
        if (leak := cuts.study.leak_in(tried.experiments.values())) is None:
            return None
        at = next(at for at, each in tried.experiments.items() if each is leak.experiment)
        message = (
            f"Changing the input from position {at + cuts.by} on changes the predictions before it by up to "
            f"{share(leak.size)}, though that is what they are scored on. {_SO}"
        )
        # An autoencoder's encoder reads the targets as they are, beside its decoder.
        is_encoded = {0, 1} <= _read_as(cuts, *cuts.study.pair(leak.experiment, leak.policy))
        return self.verdict_on(leak, message, _MASK, partial(_drawn, cuts, leak, at), not is_encoded)

    def _unshifted(self, tried: Tried) -> Finding | Fault | None:
        """The model may shift them itself, hide each from its own prediction, or be an autoencoder."""
        cuts, study, track = tried.cuts, tried.cuts.study, tried.cuts.track
        at, cut = next(iter(tried.experiments.items()))
        then, now = study.pair(cut, study.policy)
        if 1 in _read_as(cuts, then, now):
            return self._shifted(tried)
        if 1 in _embedded_shifts(cuts, then):  # the decoder has an input of its own, as in a copy task
            return None
        if (leak := study.leak_in([cuts.experiment(at, only_its_own=True)])) is None:
            return None
        is_causal = largest(cuts.effects(then, now)[: at + cuts.by]) <= thresholds.LEAK
        ordinary = ~torch.isin(study.tensors[cuts.shifts[0].name], torch.tensor(list(study.first.pad_ids)))
        is_picked = track.counted.sum() < ordinary.sum() / 2
        message = (
            "Each position's target is an input that it has already read, which changes its prediction by "
            f"{share(leak.size)}. The loss falls to zero, and the model learns only to copy."
        )
        cure = "Shift the targets so that each is the next input, or hide them in the input."
        found = self.verdict_on(
            replace(leak, crossing=None),
            message,
            cure,
            partial(_drawn, cuts, leak, at),
            bool(is_causal or is_picked),
        )
        return replace(found, module=track.site.module, op=track.site.op, source=track.site.source)


def _hides_its_targets(study: Study) -> bool:
    """Whether a model of ids predicts by position, and its targets cannot be laid beside those."""
    seen = study.first
    ids = next((each for each in seen.embedded if each.dim() == 2 and not counts_positions(each)), None)
    if ids is None or any(t.targets is not None for each in layouts_of(ids) for t in tracks_of(study, each)):
        return False
    if seen.scored:
        return any(
            not each.targets.is_floating_point() and each.targets.numel() > max(ids.shape)
            for each in seen.scored
        )
    return not seen.outputs or any(outputs[0].dim() == 3 for outputs in seen.outputs)


def _read_as(cuts: Cuts, then: Seen, now: Seen) -> set[int | None]:
    """The shifts of the targets at which the changed input reaches an embedding."""
    pairs = zip(then.embedded, now.embedded, _embedded_shifts(cuts, then), strict=False)
    return {by for one, other, by in pairs if not torch.equal(one, other)}


def _embedded_shifts(cuts: Cuts, seen: Seen) -> Iterator[int | None]:
    track = cuts.track
    for ids in seen.embedded:
        fits = track.targets is not None and ids.dim() == 2 and track.layout.fits(ids)
        yield shift_between(track.layout.by_rows(ids), track.targets, track.counted) if fits else None  # type: ignore[arg-type]


def _picked_targets(study: Study) -> Iterator[Experiment]:
    """Targets that the batch picks from an input by their places, as in a permutation model."""
    for number, scored in enumerate(study.first.scored):
        for name, ids in content(study).items():
            rows = ids.reshape(-1, ids.shape[-1])
            if (
                ids.is_floating_point()
                or scored.targets.is_floating_point()
                or scored.targets.numel() % len(rows)
            ):
                continue
            targets = scored.targets.reshape(len(rows), -1)
            for picker in study.tensors.values():
                is_one_hot = (
                    picker.numel() == targets.numel() * rows.shape[1] and picker.shape[-1] == rows.shape[1]
                )
                places = picker.float().argmax(-1) if is_one_hot else picker
                if places.numel() != targets.numel() or places.is_floating_point():
                    continue
                places = places.reshape(targets.shape).long()
                if 0 <= places.min() < places.max() < rows.shape[1] and torch.equal(
                    rows.gather(1, places), targets
                ):
                    where = torch.zeros_like(rows, dtype=torch.bool).scatter(1, places[:, -1:], True)
                    where[1:] = False  # a later segment may remember an earlier one
                    changes = {name: altered(ids, where.view(ids.shape), study.first.pad_ids)}
                    effect = partial(_effect_on_one, number=number, item=targets.shape[1] - 1)
                    yield Experiment(changes, effect, lambda then, now: None)


def _effect_on_one(then: Seen, now: Seen, number: int, item: int) -> float:
    return float(moved(then.scored[number].predictions, now.scored[number].predictions).flatten()[item])


def _drawn(cuts: Cuts, leak: Leak, at: int) -> Reach:
    study, places = cuts.study, around(at, cuts.track.counted.shape[1])
    changed = (study.see(cuts.changes(given - cuts.by, given - cuts.by), leak.policy) for given in places)
    effects = (cuts.effects(study.unchanged(leak.policy), now)[list(places)] for now in changed)
    return reach_of("position", places, effects, lambda output, given: given >= output + cuts.by)
