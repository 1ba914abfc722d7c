"""Why the loss jumped. Only once it has is the step replayed, with and without each cause."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ..diagnosis import exceptions
from ..diagnosis.last_update import Change, LastUpdate, last_updates
from ..diagnosis.moment import Moment
from ..diagnosis.replay import Observer
from ..runtime.module_state import hookable
from ..schema import spikes as limits
from ..schema.spikes import Cause, Shape, Spike
from ..schema.thresholds import LOGIT_HARM
from ..tap.ops import seeing_calls
from ..watch import bad_data
from ..watch.probe import Found, Probe, Unseen
from ..watch.watch import Watch
from .ranges import Logits

_LOOKS_AT_FIRST, _STEPS_FOR_ANOTHER = 8, 500
_MOST = 16  # spikes that are kept


class Spikes(Probe):
    def is_due(self) -> bool:
        watched = self.measured.watched  # where each optimizer has its own loss, no one loss is the run's
        return super().is_due() and (watched is None or watched.shared_loss)

    def wakes_at(self, loss: float) -> bool:
        return self.watch.history.course.break_at(self.watch.step, loss) is not None

    def look(self) -> Found:
        watch, spikes, course = self.watch, self.measured.spikes, self.watch.history.course
        spike = course.break_at(watch.step, watch.loss) if watch.step != watch.history.step else None
        if spike is None or course.looks >= _LOOKS_AT_FIRST + watch.step // _STEPS_FOR_ANOTHER:
            return ()
        goes_on = bool(spikes and course.open and spikes[-1].before == spike.before)
        if (spikes[-1].cause != Cause.UNKNOWN) if goes_on else len(spikes) >= _MOST:
            return ()
        course.looks += 1
        may_be_meant = course.is_signed or len(self.subject.optimizers) > 1
        stands_out = course.stands_out(spike)
        try:
            if watch.replays.is_resting():
                raise Unseen("The model is so large that its replays have had their share of the time.")
            watch.replays.hold(watch.step, watch.batch)
            spike = _Inquiry(watch, spike).explained(data_counts=stands_out)
        except Unseen as reason:
            spike = replace(spike, message=f"It could not be replayed. {reason}")
        counts = spike.cause not in (Cause.UNKNOWN, Cause.BATCH) or (stands_out and not may_be_meant)
        if counts and not (goes_on and spike.cause == Cause.UNKNOWN):
            self.measured.spikes = [*(spikes[:-1] if goes_on else spikes), spike]
        return ()

    def resume(self, state: dict[str, Any]) -> None:
        for step, pair in enumerate(zip(self.measured.losses, self.measured.learning_rates, strict=True)):
            self.watch.history.course.add(step, *pair)


class _Forward(Observer):
    """Spares a replay its backward pass where it can. Notes each module's attention logits if asked."""

    def __init__(self, parts: int, looks: bool) -> None:
        self.logits, self.by_module = Logits(), dict[str, float]()
        self._parts, self._looks = parts, looks

    def wants_backward(self, loss: Tensor) -> bool:
        return self._parts > 1

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in hookable(model.named_modules()) if self._looks else ():
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(self._note, name.rpartition(".")[0]))
                )
                hooks.enter_context(module.register_forward_hook(partial(self._note, name)))
            if self._looks:
                hooks.enter_context(seeing_calls(self.logits.see))
            yield

    def _note(self, name: str, *_: Any) -> None:
        while self.logits.attention:
            self.by_module[name] = max(self.by_module.get(name, 0.0), float(self.logits.attention.pop()))


class _Inquiry:
    """Every rank goes through it alike, as each decision rests on what all of them have gathered."""

    def __init__(self, watch: Watch, spike: Spike) -> None:
        self._watch, self._subject, self._replays, self._spike = watch, watch.subject, watch.replays, spike

    def explained(self, data_counts: bool) -> Spike:
        spike, earlier = self._spike, self._watch.sound_batch
        looks = list(self._replays.ask(self._look).values())
        losses, saturated, logits = zip(*looks, strict=True)
        self._loss, self._saturated = fmean(losses), fmean(saturated)
        self._logit, self._attention = max(logits)
        if spike.shape == Shape.COLLAPSE:
            return self._softmax() or spike
        if self._is_gone(self._loss):
            whose = (
                "the first rank's part"
                if self._subject.is_live and len(looks) < self._subject.ranks.size
                else "the step"
            )
            return replace(spike, message=f"A replay of {whose} has a loss of {self._loss:.4g}.")
        if self._subject.spec.precision != "fp32":
            exact = self._mean(lambda moment: self._run(moment, in_fp32=True))
            if self._is_gone(exact):
                message = f"Precision is the cause: in fp32 the same step has a loss of {exact:.4g}."
                return self._as(Cause.PRECISION, message, "Run `orchestrate check`, which finds the op.")
        before = self._mean(lambda moment: self._run(replace(moment, batch=earlier)))
        if spike.shape == Shape.SPIKE and self._is_gone(before):
            return self._data(before) if data_counts else spike
        self._in_the_weights = f"On these weights, the batch before has a loss of {before:.4g}."
        lag = None if (found := self._rate() or self._softmax()) else self._lag()
        found = found or self._logits(lag) or lag
        tried = (
            "No jump in the rate, lagging second moment, attention logit or saturated softmax explains it."
        )
        return found or replace(spike, message=f"{self._in_the_weights} {tried}")

    def _as(self, cause: Cause, message: str, cure: str, **more: Any) -> Spike:
        return replace(self._spike, cause=cause, message=message, cure=cure, **more)

    def _is_gone(self, loss: float) -> bool:
        return loss - self._spike.before < limits.GONE * (self._spike.loss - self._spike.before)

    def _run(self, moment: Moment, in_fp32: bool = False, observer: _Forward | None = None) -> float:
        replayer = self._replays.replayer
        policy = replayer.fp32 if in_fp32 else replayer.policy
        replayed = replayer.run(moment, policy, observer or self._observer(moment))
        if replayed.error is not None:
            raise Unseen(f"Its replay raised {exceptions.summary(replayed.error)}")
        return replayed.loss

    def _observer(self, moment: Moment, looks: bool = False) -> _Forward:
        return _Forward(len(self._subject.rerun.parts(moment.batch, len(moment.ranks))), looks)

    def _mean(self, question: Callable[[Moment], float]) -> float:
        return fmean(self._replays.ask(question).values())

    def _look(self, moment: Moment) -> tuple[float, float, tuple[float, str]]:
        seen = self._observer(moment, looks=True)
        loss = self._run(moment, observer=seen)
        largest = max(((logit, name) for name, logit in seen.by_module.items()), default=(0.0, ""))
        return loss, float(seen.logits.saturated), largest

    def _data(self, before: float) -> Spike:
        answers = self._replays.ask(self._rows)
        rank = max(answers, key=lambda rank: answers[rank][0])
        _, name, rows, rest = answers[rank]
        name += f" on rank {rank}" if len(answers) > 1 else ""
        if rows:
            message = (
                f"The cause is {bad_data.in_words(rows)} of {name}: without that, its loss is {rest:.4g}."
            )
            return self._as(Cause.ROWS, message, "Mend or drop those rows.", rows=rows)
        message = (
            f"The cause is {name}, though no few rows of it were found to be: the batch before has a loss of "
            f"{before:.4g} on these weights."
        )
        return self._as(Cause.BATCH, message, "Look at that batch, and mend or skip it.")

    def _rows(self, moment: Moment) -> tuple[float, str, list[int], float]:
        """The worst piece's loss and name, the rows that make it so, and the loss without them."""

        def loss_of(batch: Any) -> float:
            return self._run(replace(moment, batch=batch)) * len(pieces)

        pieces = self._subject.rerun.pieces(moment.batch, moment.step)
        loss, piece = max(((loss_of(each.batch), each) for each in pieces), key=lambda pair: pair[0])
        found = None
        if not (self._is_gone(loss) or self._replays.replayer.pager.budget):  # a paged replay is slow
            with suppress(Unseen, InputError):  # its rows cannot be taken apart
                found = bad_data.costly_rows(piece, loss_of, self._spike.before, loss)
        return loss, piece.name, *(found or ([], loss))

    def _with_another_update(self, change: Change) -> float | None:
        """The loss, had the last update been changed so. None where that cannot be worked out."""
        subject, moment = self._subject, self._replays.moment
        if subject.ranks.any(bool(self._replays.replayer.pager.budget)):  # there is no room for more weights
            return None
        scale, limit = (
            subject.conduct.gradient_scale if subject.conduct else 1.0,
            self._watch.measured.clip_norm,
        )
        if limit and not subject.is_live:  # which has yet to clip
            scale = max(1.0, self._watch.grad_norm / limit)
        weights, count = dict(moment.weights) if moment else {}, 0
        for update in last_updates(subject, scale):
            if (added := change(update)) is not None and update.name in weights:
                own, count = weights[update.name], count + 1
                weights[update.name] = own.float() + added.to(own.device)
        if not subject.ranks.any(count > 0):
            return None
        return self._mean(lambda moment: self._run(replace(moment, weights=weights)))

    def _rate(self) -> Spike | None:
        jump = self._subject.ranks.from_first(self._watch.history.course.rate_jump())
        if jump is None:
            return None
        step, before, after = jump
        last = self._watch.history.last
        last_rate, rate = last.lr if last else after, self._subject.lr

        def at_the_old_rate(update: LastUpdate) -> Tensor:
            return update.taken * (max(0.0, last_rate - before) / (rate or last_rate or after))

        message = f"The rate jumped from {before:.3g} to {after:.3g} at step {step:,}. {self._in_the_weights}"
        loss = self._with_another_update(at_the_old_rate)
        if loss is not None and loss < self._loss:
            message += f" With the last update at the old rate, the loss is {loss:.4g}."
        return self._as(
            Cause.RATE, message, f"Keep the rate near {before:.3g}, or raise it slowly and less far."
        )

    def _softmax(self) -> Spike | None:
        spike = self._spike
        has_fitted = spike.shape == Shape.COLLAPSE or 0 <= spike.before < limits.FITTED
        if not has_fitted or self._saturated < limits.SATURATED:
            return None
        message = (
            f"The loss's softmax is saturated: in a replay it gives {self._saturated:.0%} of the rows a "
            "probability of exactly 1, and so no true gradient."
        )
        if spike.shape != Shape.COLLAPSE:
            message += " What is left of it is rounding, which an adaptive optimizer follows at full speed."
        return self._as(Cause.SOFTMAX, message, "Keep the logits from growing, as label_smoothing=0.1 does.")

    def _logits(self, lag: Spike | None) -> Spike | None:
        """Below the size that harms for sure, a lag elsewhere in the model is the likelier cause."""
        first = self._subject.ranks.from_first(self._watch.measured.attention_logits.values[:1])
        if not first or self._logit < max(limits.LARGE_LOGIT, limits.LOGIT_GROWTH * first[0]):
            return None
        module = self._attention
        if lag and self._logit < LOGIT_HARM and not f"{lag.module}.".startswith(module and f"{module}."):
            return None
        message = (
            f"The attention logits of {module or 'the model'} have grown from {first[0]:,.3g} to "
            f"{self._logit:,.0f}, so that a small update moves all of a query's attention. "
            f"{self._in_the_weights}"
        )
        cure = "Normalise the queries and the keys (QK-norm), or lower the rate."
        return self._as(Cause.ATTENTION_LOGITS, message, cure, module=module)

    def _lag(self) -> Spike | None:
        gains, lags = defaultdict[str, float](float), defaultdict[str, float](float)

        def caught_up(update: LastUpdate) -> Tensor | None:
            if update.root is None:
                return None
            lag = float(update.gradient.norm() / update.root.norm())
            if not limits.LAG < lag < math.inf:
                return None
            added = update.taken * (1 - update.root / torch.maximum(update.root, update.gradient.abs()))
            module = update.name.rpartition(".")[0]
            gains[module] -= float((added * update.gradient).sum())
            lags[module] = max(lags[module], lag)
            return added

        loss = self._with_another_update(caught_up)
        if loss is None or not self._loss - loss > limits.LAG_EXPLAINS * (self._loss - self._spike.before):
            return None
        module = max(gains, key=gains.__getitem__, default="")
        message = (
            f"Adam's second moment lags in {module or 'the model'}: the gradient is {lags[module]:,.3g} "
            "times its root, so the steps are too long. Had it kept up in the last update, the loss would be "
            f"{loss:.4g}."
        )
        cure = (
            "Keep it from decaying, with amsgrad=True. If that gradient was never so large before, "
            "lower beta2 or the rate."
        )
        return self._as(Cause.SECOND_MOMENT, message, cure, module=module)
