"""Follows a user's run from update to update: measures it, and hands what fails to the investigator."""

import math
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..diagnosis import exceptions
from ..runtime.readout import read_numbers
from ..runtime.subject import LossScale
from ..schema.records import Fault, Step
from .interception import Interception
from .investigator import Investigator
from .listener import Listener, Pass, Update
from .models import Roots
from .peers import rank_and_size
from .run import Audience, Run
from .subject import is_sharded

_THINNED_EVERY = 64  # steps


class Follower(Listener):
    def __init__(
        self,
        audience: Audience,
        on_fault: str,
        stop: Callable[[Fault], BaseException],
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        """`stop` makes the exception that ends the loop."""
        roots = Roots(model)
        self.interception = Interception(self, roots, optimizers)
        self.run = Run(roots, self.interception.recorder)
        self._audience, self._stop = audience, stop
        self._investigator = Investigator(self.run, audience, on_fault)
        self._probing = ExitStack()
        self._met = False
        self._clock = time.perf_counter()

    def before_forward(self) -> None:
        run, habits = self.run, self.run.recorder.habits
        if run.gauges is None:
            run.keep_first_state()
            self._clock = time.perf_counter()
        elif self._investigator.looking:
            run.gauges.begin(run.next_step, with_hooks=not (habits.compiles or habits.counts_ops))

    def around_call(self) -> AbstractContextManager[Any]:
        gauges = self.run.gauges
        return gauges.forward() if gauges and gauges.samples_ranges else nullcontext()

    def models_changed(self) -> None:
        self.run.forget_models()
        self._investigator.recent.clear()

    def before_update(self, update: Update) -> None:
        run, investigator = self.run, self._investigator
        if not (update.passes and run.roots.found):
            return
        if not self._met:
            self._meet()
        new_step = run.count(update.optimizer)
        gauges = run.fit_gauges(update)
        if run.recorder.peeking:
            investigator.find_hidden_autocast(update.passes)
            gauges = run.fit_gauges(update)
        gauges.subject.scaler = LossScale(update.loss_scale is not None, update.loss_scale or 1.0)
        spoiled = run.history.measured.fault  # by the update before, as its probe found
        losses, squares, spoilers = zip(*run.peers.table([*_own_numbers(update), bool(spoiled)]), strict=True)
        loss, norm = sum(losses) / len(losses), math.sqrt(sum(squares) / _copies(update, run.peers.size))
        finite = math.isfinite(loss) and math.isfinite(norm)
        if investigator.looking:
            if gauges.samples_ranges:
                gauges.read_ranges()
            if any(spoilers):
                investigator.spoiled_weights(spoiled)
            elif update.shared and investigator.holding:
                update.hold_back = True
            elif not finite:
                investigator.failed(update, losses)
            elif not update.shared:
                investigator.went_well(update.passes)
        now, scale = time.perf_counter(), update.loss_scale or 1.0
        record = Step(
            0.0 if update.shared else loss, norm, scale, gauges.subject.lr, update.applies, now - self._clock
        )
        warming_up = run.history.last is not None and record.lr > run.history.last.lr
        self._clock = now
        if new_step:
            run.history.add(record)
        else:
            run.history.amend(record)
        probed = update.applies and finite and investigator.looking and update.optimizer is not None
        if probed and gauges.aim_at(update.parameters, warming_up):
            self._probing.enter_context(gauges.updating())
        self._stop_if_asked()

    def after_update(self, update: Update) -> None:
        run = self.run
        self._probing.close()
        if run.gauges is None or run.history.last is None:
            return
        run.updates += update.applies
        run.gauges.subject.updates = run.updates
        if run.history.measured.fault and run.peers.size == 1:  # other ranks hear of it at the next update
            self._investigator.spoiled_weights(run.history.measured.fault)
        if run.step % _THINNED_EVERY == 0:
            run.history.thin_samples()
        self._audience.stepped(run.step, run.history.last)
        self._stop_if_asked()

    def abandoned(self, passes: list[Pass]) -> None:
        run = self.run
        if rank_and_size()[1] > 1:  # the other ranks may not have done the same, and cannot be asked
            run.history.measured.warn("The loop dropped a batch whose loss was not finite.")
            return
        gauges = run.fit_gauges()
        run.count_abandoned()
        if self._investigator.looking:
            self._investigator.failed(Update(None, [], passes, skipped=True), [math.nan])
        record = Step(math.nan, math.nan, gauges.subject.scaler.scale, gauges.subject.lr, False, math.nan)
        run.history.add(record)
        self._audience.stepped(run.step, record)
        self._stop_if_asked()

    def finish(self, error: BaseException | None = None) -> None:
        """`error` is what ended the loop."""
        run, followed = self.run, not self.run.recorder.closed
        self.interception.close()
        run.peers.leave(failed=False)
        run.history.watched.ended = True
        try:
            if followed and self._investigator.looking and run.roots.parameters():
                self._investigator.at_the_end(error, self.interception)
        except Exception as failure:
            run.history.measured.warn(f"The last step could not be replayed. {exceptions.summary(failure)}")

    def gave_up(self, error: Exception) -> None:
        run, measured = self.run, self.run.history.measured
        with suppress(Exception):
            run.peers.leave(failed=True)
        measured.traceback = "".join(traceback.format_exception(error))
        cause = exceptions.summary(error)
        measured.reason = f"Watching ended at step {max(0, run.step):,}, and the run went on. {cause}"
        measured.warn(measured.reason)
        with suppress(Exception):
            self._audience.tell(measured.reason)

    def _stop_if_asked(self) -> None:
        if fault := self._investigator.stop_at:
            self.run.peers.gather(None)  # the launcher ends all ranks with the first, so each saves before
            self.stop_with = self._stop(fault)

    def _meet(self) -> None:
        self._met, peers = True, self.run.peers
        if peers.meet():
            self._audience.folder = peers.gather(self._audience.folder)[0]
            return
        warning = "Not every rank is watched, so this one is followed alone. Start each with the watcher."
        if self._investigator.on_fault != "continue":
            self._investigator.on_fault = "continue"
            warning += " It can neither stop nor heal the run."
        self.run.history.measured.warn(warning)


def _own_numbers(update: Update) -> tuple[float, float]:
    """This rank's loss and squared gradient norm: the step's one wait for the device."""
    gradients, clipping = update.gradients(), update.clipping
    norms: Sequence[Tensor] = ()
    if clipping and clipping.gradients == len(gradients) and not is_sharded(clipping.norm):
        norms = [clipping.norm]
    elif gradients:
        gradients = [torch.view_as_real(each) if each.is_complex() else each for each in gradients]
        narrow = any(each.element_size() < 4 for each in gradients)
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float32 if narrow else None)
    numbers = read_numbers([*(each.loss for each in update.passes), *norms])
    losses, sizes = numbers[: len(update.passes)], numbers[len(update.passes) :]
    if math.inf in sizes and all(each.isfinite().all() for each in gradients):  # only the squares overflowed
        sizes = [float(each.double().norm()) for each in gradients]
    return sum(losses), sum(size * size for size in sizes) / update.gradient_scale**2


def _copies(update: Update, ranks: int) -> int:
    """How many of the ranks hold each gradient value."""
    weight: Any = update.parameters[0]
    if not is_sharded(weight) or ranks == 1:
        return ranks
    replicated = [dim for dim, place in enumerate(weight.placements) if place.is_replicate()]
    return math.prod(map(weight.device_mesh.size, replicated))
