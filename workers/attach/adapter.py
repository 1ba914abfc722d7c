"""Turns what is heard of a user's loop into the moments of a Watch's steps."""

import math
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..diagnosis import exceptions
from ..diagnosis.moment import Moment
from ..probes import PROBES
from ..runtime import free_memory
from ..runtime.conduct import Backward
from ..runtime.module_state import LocalState, read_state
from ..runtime.subject import LossScale
from ..runtime.tensors import HALF, is_sharded, local, size_in_bytes
from ..schema.records import Fault, Finding, Measurements, Memory, Step, Watched
from ..schema.spec import Spec, Train, Wrap
from ..schema.vocabulary import Ended, OnFault, Phase, Status
from ..tap.patches import Patches
from ..watch import schedules
from ..watch.probe import Unseen
from ..watch.schedules import Pace
from ..watch.watch import Watch
from . import deepspeed_engine
from .events import Listener, Pass, Update
from .gradient_norms import GradientNorms
from .interception import Interception
from .loop import Loop, MicroBatch, kept_in_fp32, loop_of, precision_of
from .models import Roots
from .peers import Peers, rank_and_size
from .responder import Audience, Responder
from .tape import Output, Setting

_LARGEST_SPARSE = 2**22  # weights, of which the probes would make a dense gradient


class Adapter(Listener):
    def __init__(
        self,
        audience: Audience,
        responder: Responder,
        stop: Callable[[Fault | Finding], BaseException],
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
    ) -> None:
        """`stop` makes the exception that ends the loop."""
        self._roots, self.peers, self._norms = Roots(model), Peers(), GradientNorms()
        self.interception = Interception(self, self._roots, optimizers)
        self.watched = Watched(how=Ended.RUNNING, shared_loss=True)
        self.measured, self.spec = Measurements(watched=self.watched), Spec("")
        self.responder = responder
        self._recorder, self._audience, self._stop = self.interception.recorder, audience, stop
        self._watch: Watch | None = None  # until the first update
        self._fitted_to: tuple[Any, ...] = ()
        self._first_state: tuple[int, LocalState] | None = None
        self._step, self._updates, self._begun, self._met, self._speaks = -1, 0, False, False, False
        self._optimizers: list[Optimizer] = []
        self._stepped: set[Optimizer | None] = set()  # in the current step
        self._probing = ExitStack()
        self._record: Step | None = None
        self._clock = time.perf_counter()
        self._memory_before: int | None = None
        self._activation_bytes = 0

    @property
    def _next_step(self) -> int:
        """A step ends when one of its optimizers steps again."""
        return self._step + (self._stepped >= set(self._optimizers))

    def before_forward(self) -> None:
        self.peers.announce()
        step, device = self._next_step, self._recorder.device
        if self._watch is None:
            modules = {name: module for module, name in self._roots.names.items()}
            self._first_state, self._clock = (
                (self._roots.version, read_state(modules, device)),
                time.perf_counter(),
            )
        elif self.responder.looking:
            self._watch.before_step(step, None)
            self._begun = True
        self._memory_before = free_memory.in_use(device) if step.bit_count() <= 1 else None

    def around_call(self) -> AbstractContextManager[Any]:
        return self._watch.forward() if self._watch and self._begun else nullcontext()

    def around_backward(self, described: Callable[[], Backward]) -> AbstractContextManager[Any]:
        if self._memory_before is not None:
            kept = free_memory.in_use(self._recorder.device) - self._memory_before
            self._activation_bytes, self._memory_before = max(self._activation_bytes, kept), None
        watch = self._watch
        audits = watch and self.responder.looking and watch.is_due(Pace.CONDUCT)
        return watch.backward(described()) if watch and audits else nullcontext()

    def after_backward(self, passes: int) -> None:
        weights = self._watch.subject.parallel.parameters if self._watch else self._roots.parameters()
        self._norms.after_pass(passes, weights.values())

    def saving(self) -> None:
        if self._watch:
            self._watch.saved_before = self._step + 1

    def models_changed(self) -> None:
        self._watch, self._optimizers, self._stepped, self._begun = None, [], set(), False

    def before_update(self, update: Update) -> None:
        if update.optimizer not in self._optimizers:
            self._roots.adopt_loose(update.parameters)
        if not (update.passes and self._roots.found):
            return
        if not self._met:
            self._meet()
        self._count(update)
        own_loss, squares = self._norms.read(update)
        watch, refits = self._watch, self._fitted_to != self._key()
        row = own_loss, squares, refits or watch is None or not self._begun or watch.is_busy
        losses, all_squares, busy = zip(
            *self.peers.table(row, (self._step, len(update.parameters))), strict=True
        )
        loss, norm = sum(losses) / len(losses), math.sqrt(sum(all_squares) / _copies(update, self.peers.size))
        speaks = any(busy) or not math.isfinite(loss + norm) or (watch is not None and watch.wakes_at(loss))
        with self.peers.together(speaks):
            watch = self._ready(update)
            if update.shared:
                update.hold_back = self.responder.holding
            elif self.responder.looking:
                watch.after_backward(loss, norm, own_loss)
                update.hold_back = self.responder.respond(watch)
        now, subject = time.perf_counter(), watch.subject
        own = 0.0 if update.shared else loss
        self._record = Step(own, norm, subject.scaler.scale, subject.lr, update.applies, now - self._clock)
        self._clock, self._speaks = now, speaks
        if update.applies and update.optimizer and self.responder.looking and math.isfinite(loss + norm):
            with self.peers.together(speaks):
                self._probing.enter_context(watch.updating())
        if self.responder.stop_at:
            watch.history.add(self._step, self._record)
            self._stop_if_asked()

    def after_update(self, update: Update) -> None:
        watch, record, self._record = self._watch, self._record, None
        if watch is None or record is None:
            return
        with self.peers.together(self._speaks):
            self._probing.close()
            watch.subject.updates = self._updates = self._updates + update.applies
            if self.responder.looking:
                watch.after_step(record)
            else:
                watch.history.add(self._step, record)
            self.responder.respond(watch, after_the_update=True)
        self._begun = False
        self._audience.stepped(self._step, watch.history.last or record)
        self._stop_if_asked()

    def abandoned(self, passes: list[Pass]) -> None:
        if rank_and_size()[1] > 1:  # the other ranks may not have done the same, and cannot be asked
            self.measured.warn("The loop dropped a batch whose loss was not finite.")
            return
        self._failed_before_its_update(passes)
        self._stop_if_asked()

    def finish(self, error: BaseException | None = None, cut_short: bool = False) -> None:
        """`error` is what ended the loop. Asks no other rank, as they may be gone or waiting."""
        followed, watched = not self._recorder.closed, self.watched
        self.interception.close()
        self.peers.part()
        watched.ended, watched.how = True, Ended.STOPPED if self.stop_with else Ended.FINISHED
        self.interception.conduct.finished = error is None and not (self.stop_with or cut_short)
        if error is not None:
            watched.how, watched.error = Ended.RAISED, exceptions.summary(error)
        if followed and self.responder.looking and self._roots.found:
            self.responder.on_fault = OnFault.CONTINUE
            try:
                self._look_at_the_end(error)
            except Exception as failure:
                watched.unseen = f"Its last step could not be looked at. {exceptions.summary(failure)}"

    def gave_up(self, error: Exception) -> None:
        self.peers.part()
        measured, cause = self.measured, exceptions.summary(error)
        measured.traceback = "".join(traceback.format_exception(error))
        measured.reason = f"Watching ended at step {max(0, self._step):,}, and the run went on. {cause}"
        measured.warn(measured.reason)
        self._watch = None
        with suppress(Exception):
            self._audience.tell(measured.reason)

    def snapshot(self) -> Measurements:
        measured, first = replace(self.measured), self.responder.first
        if self._recorder.habits.captures:
            self.watched.unseen = "Its steps are replays of a CUDA graph, which cannot be followed."
        if self._watch:
            with self._recorder.paused():
                self._watch.complete(measured)
                measured.memory = _memory_of(self._watch.subject)
        if first is None and measured.reason:  # watching failed, so what became of the run is not known
            return replace(measured, status=Status.ERROR, fault=None)
        if first is None or not first.ends_the_run:
            return replace(measured, status=Status.FINISHED, fault=None)
        return replace(measured, status=Status.FAILED, fault=first.fault, fp32_same_step=first.fp32_same_step)

    def _look_at_the_end(self, error: BaseException | None) -> None:
        """A loop may end before its update, because an op refused or because it saw a NaN itself."""
        interception, failed, inspected = self.interception, self._recorder.failed, self._recorder.inspected
        results = [*(self._recorder.unspent() if error else ()), *([inspected] if inspected else ())]
        spoiled = [
            output
            for output, tensor in results
            if local(tensor).isnan().any() or (tensor.numel() == 1 and local(tensor).isinf().any())
        ]
        passes = interception.waiting
        if spoiled:
            passes = [interception.unfinished(max(spoiled, key=lambda output: output.call.order))]
        if not all(each.loss.isfinite() for each in passes):
            self._failed_before_its_update(passes)
        elif isinstance(error, Exception) and id(error) in (
            interception.backward_error,
            failed and failed[1],
        ):
            self._step = self._next_step
            passes = [interception.unfinished(Output(failed[0], 0))] if failed else passes[-1:]
            watch = self._ready(Update(None, [], passes))
            watch.subject.phase = Phase.FORWARD if failed else Phase.BACKWARD
            watch.on_error(error, self._step, watch.batch)
            self.responder.respond(watch)
        elif self._watch and self._watch.history.last and not isinstance(error, KeyboardInterrupt):
            self._watch.look_back()
            self.responder.respond(self._watch, after_the_update=True)

    def _failed_before_its_update(self, passes: list[Pass]) -> None:
        self._step, self._stepped = self._step + 1, set(self._optimizers)
        watch = self._ready(Update(None, [], passes))
        if self.responder.looking:
            watch.after_backward(math.nan, math.nan)
            self.responder.respond(watch)
        record = Step(math.nan, math.nan, watch.subject.scaler.scale, watch.subject.lr, False, math.nan)
        watch.history.add(self._step, record)
        self._begun = False
        self._audience.stepped(self._step, record)

    def _count(self, update: Update) -> None:
        optimizer = update.optimizer
        if not self._stepped or optimizer in self._stepped:
            self._step, self._stepped = self._step + 1, set()
        elif not update.shared:
            self.watched.shared_loss = False
        self._stepped.add(optimizer)
        if optimizer is not None and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            self.watched.optimizers = len(self._optimizers)

    def _key(self) -> tuple[Any, ...]:
        habits = self._recorder.habits
        hides_ops = habits.compiles or habits.counts_ops
        return (
            self._roots.version,
            habits.autocast,
            habits.inner_autocast,
            hides_ops,
            self.responder.healed_at,
        )

    def _ready(self, update: Update) -> Watch:
        """The Watch, at the step of this update. A new one if the loop is not what it was thought to be."""
        batch, habits = list(map(MicroBatch, update.passes)), self._recorder.habits
        watch = self._fitted(update)
        if self._recorder.peeking and habits.compiles and not habits.autocast:
            habits.autocast = self._hidden_autocast(watch, batch[:1])
            habits.inner_autocast = habits.autocast is not None
            watch = self._fitted(update)
        loop = watch.subject
        if update.optimizer:
            loop.scaler = LossScale(update.loss_scale is not None, update.loss_scale or 1.0)
        watch.step, watch.batch, loop.activation_bytes = self._step, batch, self._activation_bytes
        if watch.is_busy:
            calls = (call for each in update.passes for call in each.tape.calls if call.module is not None)
            self.interception.conduct.forward_line = next((call.line for call in calls), "")
            stepped = {w for w in update.parameters if w.grad is None or not _is_large_and_sparse(w.grad)}
            loop.updated = {name: w for name, w in loop.parallel.parameters.items() if w in stepped}
        return watch

    def _fitted(self, update: Update) -> Watch:
        roots, habits, earlier = self._roots, self._recorder.habits, self._watch
        if earlier and self._fitted_to == self._key():
            return earlier
        precision, half = precision_of(roots, habits)
        own = kept_in_fp32(roots) if precision.endswith("-true") else []
        wide = [name for name in (*own, *self.responder.healed) if name in roots.names.values()]
        names = {weight: name for name, weight in roots.parameters().items()}
        setting = Setting(roots.names, names, half, habits.autocast is not None, habits.inner_autocast)
        self.peers.device, ranks = self._recorder.device, rank_and_size()[1]
        train = Train(compile=habits.compiles or habits.counts_ops)
        spec = Spec(
            "", precision, world_size=ranks, device=self.peers.device.type, fp32_modules=wide, train=train
        )
        loop = loop_of(roots, spec, setting, self._optimizers, self.peers, habits.under_ddp)
        loop.own_hooks, loop.updates = {handle.id for handle in self.responder.hooks}, self._updates
        loop.updated, loop.conduct = dict(loop.parallel.parameters), self.interception.conduct
        self.responder.kept_in_fp32, self.responder.roots = (
            own,
            list(roots.model._modules) if roots.several else [],
        )
        self._forget_other_modules(set(roots.names.values()))
        watch = self._new_watch(loop)
        watch.before_step(self._step, None)
        watch.put_off(Pace.RANGES)  # as its forward pass is over
        if earlier:
            watch.history, watch.sound_batch = earlier.history, earlier.sound_batch
        if earlier and self._fitted_to[0] == roots.version:
            watch.replays.states.adopt(earlier.replays.states.local_state())
        elif self._first_state and self._first_state[0] == roots.version:
            watch.replays.states.adopt(self._first_state[1])
        else:  # what its modules held before this step is not known
            watch.put_off(Pace.REPLAYS)
        self._watch, self._fitted_to, self._first_state, self._begun = watch, self._key(), None, True
        if self.responder.first is None:
            self._describe(loop, update)
        return watch

    def _new_watch(self, loop: Loop) -> Watch:
        is_tiny, probes = sum(map(_count, loop.parallel.parameters.values())) < schedules.TINY_MODEL, PROBES
        if self._recorder.habits.under_deepspeed:
            probes = list(map(deepspeed_engine.limited, PROBES))
            if self.responder.on_fault == OnFault.HEAL:
                self.responder.on_fault = OnFault.CONTINUE
                self.measured.warn("DeepSpeed's updates cannot be held back, so the run is not healed.")
        return Watch(loop, probes, schedules.WATCHED_TINY if is_tiny else schedules.WATCHED, self.measured)

    def _hidden_autocast(self, watch: Watch, batch: list[MicroBatch]) -> torch.dtype | None:
        """Compiled code hides its autocast, which an uncompiled replay shows."""

        def question(moment: Moment) -> torch.dtype | None:
            found = []

            def noting(enter: Any, context: Any) -> Any:
                found.append(context._enabled and context.fast_dtype)
                return enter(context)

            with Patches({"torch.autocast.__enter__": lambda enter: partial(noting, enter)}):
                watch.replays.replayer.run(moment, watch.replays.replayer.fp32)
            return next((dtype for dtype in found if dtype in HALF), None)

        try:
            watch.replays.hold(self._step, batch)
            return next(filter(None, watch.replays.ask(question).values()), None)
        except Unseen:
            return None
        finally:
            watch.replays.release()

    def _forget_other_modules(self, known: set[str]) -> None:
        measured = self.measured
        measured.layers = [layer for layer in measured.layers if layer.name in known]
        measured.activation_peaks = {
            name: s for name, s in measured.activation_peaks.items() if name in known
        }

    def _describe(self, loop: Loop, update: Update) -> None:
        """As the nearest of our own set-ups."""
        ranks, measured = loop.spec.world_size, self.measured
        shard = "ddp" if ranks > 1 else "none"
        train = Train(
            lr=loop.lr,
            accumulate=max(1, len(update.passes)),
            clip_norm=update.clipping.limit if update.clipping else None,
            compile=self._recorder.habits.compiles,
        )
        wrap = Wrap(shard="fsdp" if loop.parallel.sharded else shard)
        self.spec = replace(loop.spec, wrap=wrap, train=train, fp32_modules=[])
        weights = loop.parallel.parameters.values()
        measured.trained_parameters = sum(_count(weight) for weight in weights if weight.requires_grad)
        measured.frozen_parameters = sum(_count(weight) for weight in weights if not weight.requires_grad)
        measured.batch_size = sum(each.tape.rows for each in update.passes) * ranks or None

    def _stop_if_asked(self) -> None:
        if fault := self.responder.stop_at:
            self.peers.any(False)  # the launcher ends all ranks with the first, so each saves before
            self.stop_with = self._stop(fault)

    def _meet(self) -> None:
        self._met, watched = True, self.peers.meet()
        rank, size = rank_and_size()
        together = self.peers.size == size
        self._audience.take_place(rank, leads=rank == watched[0], alone=not together)
        self._audience.folder = self.peers.from_first(self._audience.folder)
        if not together:
            warning = "Not every rank is watched, so this one is followed alone."
            if self.responder.on_fault != OnFault.CONTINUE:
                warning += " It can neither stop nor heal the run."
            self.measured.warn(warning)


def _copies(update: Update, ranks: int) -> int:
    """How many of the ranks hold each gradient value."""
    weight: Any = update.parameters[0]
    if not is_sharded(weight) or ranks == 1:
        return ranks
    replicated = [dim for dim, place in enumerate(weight.placements) if place.is_replicate()]
    return math.prod(map(weight.device_mesh.size, replicated))


def _count(weight: torch.Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO's stage 3 leaves an empty tensor


def _is_large_and_sparse(gradient: torch.Tensor) -> bool:
    return gradient.is_sparse and gradient.numel() > _LARGEST_SPARSE


def _memory_of(loop: Any) -> Memory | None:
    if loop.ranks.device.type != "cuda":
        return None
    weights, peak = (
        list(loop.parallel.parameters.values()),
        torch.cuda.max_memory_allocated(loop.ranks.device),
    )
    trained = [weight for weight in weights if weight.requires_grad]
    held = size_in_bytes(weights), size_in_bytes(trained), size_in_bytes(loop.optimizer_state())
    return Memory(peak, *held, max(0, peak - sum(held)))
