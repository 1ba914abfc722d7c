"""Patches torch so that any loop's forward passes, backward passes and updates reach a listener."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..diagnosis.source_lines import calling_line
from ..runtime.conduct import Backward, Conduct
from ..runtime.live_objects import instances_of
from ..runtime.tensors import local
from ..tap.patches import Patches
from .deepspeed_engine import Engines
from .events import Listener, Pass, Update
from .models import Roots
from .recorder import Recorder
from .scripts import around_import
from .side_calls import SideCalls
from .tape import Constant, Source

_MOST_PASSES = 4096  # that wait for one update


class _Shield:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self._on_error(error)
        return isinstance(error, Exception)


class Interception:
    current: "Interception | None" = None  # a process has one torch to patch

    def __init__(self, listener: Listener, roots: Roots, optimizers: Sequence[Optimizer] = ()) -> None:
        """With `optimizers`, the steps of any other are not followed."""
        self.shield = _Shield(self._give_up)
        self.recorder = Recorder(roots, self.shield, self._before_call, listener.around_call)
        self.conduct = Conduct()
        self.side_calls = SideCalls(self.conduct, self.recorder, self.shield)
        self._engines = Engines(self.recorder, self.shield, self._begin_update, self._end_update)
        self.passes: list[Pass] = []
        self.backward_error = 0  # its id
        self._listener, self._roots, self._only = listener, roots, list(optimizers)
        self._patches = Patches(
            {
                "torch.nn.Module.__call__": self._module_call,
                "torch.nn.Module.state_dict": self._state_dict,
                "torch.Tensor.backward": self._tensor_backward,
                "torch.autograd.backward": self._backward,
                "torch.autograd.grad": self._grad,
                "torch.compile": self._compile,
                "torch.optim.Optimizer.__init__": self._new_optimizer,
                "torch.amp.GradScaler.scale": self._scale,
                "torch.amp.GradScaler.step": self._scaler_step,
                **self.side_calls.patches(),
            }
        )
        # The compiler must see the code that it would see unwatched, or it may fuse other ops.
        self._unpatched, self._aside = self._patches.lifted, self.recorder.stands_aside
        self._count_at_a_foreign_pass, self.process = -1, os.getpid()
        self._undo = ExitStack()
        self._has_optimizer = bool(optimizers) or _is_optimized(roots)
        self._count = 0  # of the passes so far
        self._used = False  # an optimizer has had `passes`
        self._begun = False  # the listener has heard of this update's first forward pass
        self._updated = False  # since the newest optimizer was made
        self._witness: Tensor | None = None  # a weight whose gradient goes when the loop drops its passes
        self._scaler: GradScaler | None = None
        self._scaled_by: Tensor | None = None
        self._open: Update | None = None
        self._step_frame: FrameType | None = None  # of the optimizer's step that is under way
        self._stepped = False

    def install(self) -> None:
        self._patches.apply()
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_step))
        # The compiler notes torch's own functions as it is imported, to know them later.
        self._undo.enter_context(around_import("torch._dynamo", self._unpatched))
        self._undo.enter_context(self._engines.following())
        Interception.current = self

    def remove(self) -> None:
        self.recorder.closed = True
        self._patches.remove()
        if not self.recorder.busy:
            self.recorder.listen(False)
        if Interception.current is self:
            Interception.current = None

    def close(self) -> None:
        """Unlike `remove`, not for a moment at which torch is going through its hooks."""
        self.remove()
        self.recorder.listen(False)
        self._undo.close()

    @property
    def waiting(self) -> list[Pass]:
        """The passes that no optimizer has used yet."""
        return [] if self._used else self.passes

    def unfinished(self, end: Source) -> Pass:
        """The pass that is under way, as far as it came."""
        return Pass(self._count, [(end, None)], torch.tensor(torch.nan))

    def _give_up(self, error: Exception) -> None:
        if not self.recorder.closed:
            self.remove()
            self._listener.gave_up(error)

    def _follow_this_thread(self) -> None:
        """A loop may train in any one thread."""
        self.recorder.thread, self.recorder.listening = threading.get_ident(), False

    def _is_a_new_thread(self) -> bool:
        """Not one of autograd's or DataParallel's, which work while the recorder is busy."""
        recorder = self.recorder
        return threading.get_ident() != recorder.thread and not (recorder.busy or recorder.closed)

    # The forward pass.

    def _module_call(self, original: Any) -> Any:
        recorder = self.recorder

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            may_move = not torch.compiler.is_compiling() and not self._count and self._is_a_new_thread()
            if may_move and torch.is_grad_enabled() and any(w.requires_grad for w in module.parameters()):
                self._follow_this_thread()
            if self._aside():
                if recorder.peeking and not torch.compiler.is_compiling():
                    with self.shield:
                        recorder.peek(module)
                return original(module, *args, **kwargs)

            def run(*args: Any, **kwargs: Any) -> Any:
                with self._unpatched() if recorder.habits.compiles and recorder.busy else nullcontext():
                    return original(module, *args, **kwargs)

            result = recorder.call_module(module, run, args, kwargs)
            self._stop_if_asked()
            return result

        return call

    def _state_dict(self, original: Any) -> Any:
        def state_dict(*args: Any, **kwargs: Any) -> Any:
            if not self._aside():
                self._listener.saving()
            return original(*args, **kwargs)

        return state_dict

    def _compile(self, original: Any) -> Any:
        def compile_(model: Any = None, **options: Any) -> Any:
            if model is None:
                return lambda function: compile_(function, **options)
            compiled = original(model, **options)
            if compiled is model:  # compiling is switched off
                return compiled
            self.recorder.habits.compiles = True
            return self._compiled(model, compiled) if hasattr(compiled, "__code__") else compiled

        return compile_

    def _compiled(self, function: Any, compiled: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._unpatched():
                return compiled(*args, **kwargs)

        @wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._aside():
                return compiled(*args, **kwargs)
            return self.recorder.call_compiled(function, run, args, kwargs)

        return call

    def _before_call(self) -> None:
        if self._used:
            self.passes, self._used = [], False
        if self.passes or self.recorder.inspected:
            self._look_for_abandoned_passes()
        if not self._begun and self._open is None:
            self._begun = True
            self._listener.before_forward()

    def _look_for_abandoned_passes(self) -> None:
        dropped, inspected = [], self.recorder.inspected
        if self._witness is not None and self._witness.grad is None and not self._roots.several:
            dropped, self.passes = self.passes, []
        if inspected and not inspected[1].isfinite():
            dropped = [*dropped, self.unfinished(inspected[0])]
            self._count += 1
        self.recorder.inspected = None
        if not all(each.loss.isfinite() for each in dropped):
            self._listener.abandoned(dropped)
            self._begun = False

    # The backward pass.

    def _tensor_backward(self, original: Any) -> Any:
        def backward(*args: Any, **kwargs: Any) -> Any:
            # Or torch would hand the call to the recorder, and switch it on again afterwards.
            if not self._aside():
                self.recorder.listen(False)
            return original(*args, **kwargs)

        return backward

    def _backward(self, original: Any) -> Any:
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self._aside():
                if not torch.compiler.is_compiling() and self._is_a_new_thread():
                    if (
                        self._count == self._count_at_a_foreign_pass
                    ):  # the thread that was followed has paused
                        self._follow_this_thread()
                        self.passes, self._used = [], False
                    self._count_at_a_foreign_pass = self._count
                return original(tensors, grad_tensors, *args, **kwargs)
            with self._passing(tensors, grad_tensors):
                original(tensors, grad_tensors, *args, **kwargs)
            if not self._has_optimizer and self._roots.parameters():
                self._update_by_hand()

        return backward

    def _grad(self, original: Any) -> Any:
        def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any) -> Any:
            if isinstance(inputs, Iterator):
                inputs = tuple(inputs)
            of_weights = not self._aside() and all(isinstance(x, nn.Parameter) for x in _listed(inputs))
            is_a_pass = of_weights and not kwargs.get("create_graph")
            with self._passing(outputs, grad_outputs, fills_gradients=False) if is_a_pass else nullcontext():
                return original(outputs, inputs, grad_outputs, *args, **kwargs)

        return grad

    @contextmanager
    def _passing(self, tensors: Any, gradients: Any, fills_gradients: bool = True) -> Iterator[None]:
        recorder, looking, scale = self.recorder, ExitStack(), self._scaled_by
        recorder.listen(False)
        with recorder.paused():
            with self.shield:
                self._add_pass(self._engines.losses(_listed(tensors)), _listed(gradients))
                described = partial(_described, self.passes[-1], _listed(tensors), scale, fills_gradients)
                looking.enter_context(self._listener.around_backward(described))
            try:
                yield
            except Exception as error:
                self.backward_error = id(error)
                raise
            finally:
                with self.shield:
                    looking.close()
            with self.shield:
                self._listener.after_backward(len(self.passes))
                keeps_gradients = not recorder.habits.under_deepspeed
                if keeps_gradients and (self._witness is None or self._witness.grad is None):
                    weights = self._roots.parameters().values()
                    self._witness = next((weight for weight in weights if weight.grad is not None), None)
        recorder.listen(recorder.listens_early)

    def _add_pass(self, tensors: list[Tensor], gradients: list[Tensor | None]) -> None:
        dropped = self._witness is not None and self._witness.grad is None and not self._roots.several
        if self._used or dropped or len(self.passes) >= _MOST_PASSES:
            self.passes, self._used = [], False
        if len(gradients) != len(tensors):
            gradients = [None] * len(tensors)
        sources = [self.recorder.source_of(tensor, []) for tensor in tensors]
        self.recorder.end_pass(sources)
        values = [self._unscaled_value(tensor) for tensor in tensors]
        loss = values[0] if len(values) == 1 else torch.stack(values).sum()
        self.passes.append(Pass(self._count, list(zip(sources, gradients, strict=True)), loss))
        self._count, self._scaled_by = self._count + 1, None
        self.conduct.passes += 1

    def _unscaled_value(self, loss: Tensor) -> Tensor:
        value = local(loss.detach()).mean()  # a copy too, as a loop may divide its loss in place afterwards
        return value if self._scaled_by is None else value / self._scaled_by

    def _scale(self, original: Any) -> Any:
        def scale(scaler: GradScaler, outputs: Any) -> Any:
            is_the_loops = not (self._aside() or self.recorder.habits.under_deepspeed)
            if not (is_the_loops and scaler.is_enabled() and isinstance(outputs, Tensor)):
                return original(scaler, outputs)
            with self.recorder.paused():
                scaled = original(scaler, outputs)
                with self.shield:
                    self.recorder.alias(scaled, outputs)
                    self._scaled_by, self.side_calls.scaler = scaler._get_scale_async(), scaler
            return scaled

        return scale

    # The update.

    def _new_optimizer(self, original: Any) -> Any:
        def initialise(*args: Any, **kwargs: Any) -> None:
            if not self._aside() and not self._only:
                with self.shield:
                    if self._updated:
                        self.recorder.forget_models()
                        self._listener.models_changed()
                    self.passes, self._witness = [], None
                    self.conduct.optimizer, self.conduct.parameters, self.conduct.clippings = None, [], []
                    self._has_optimizer, self._updated, self._begun = True, False, False
            original(*args, **kwargs)
            if not self._aside() and self.recorder.listens_early:
                self.recorder.listen(True)

        return initialise

    def _scaler_step(self, original: Any) -> Any:
        def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._aside() or not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            self._scaler, self._stepped = scaler, False
            try:
                result = original(scaler, optimizer, *args, **kwargs)
                if not self._stepped and self._follows(_innermost(optimizer)):
                    self._begin_update(_innermost(optimizer), skipped=True)
                    self._end_update()
            finally:
                self._scaler = None
            return result

        return step

    def _follows(self, optimizer: Optimizer) -> bool:
        if self._engines.stepping is not None:
            return False
        return not self._only or any(optimizer is _innermost(given) for given in self._only)

    def _is_inside_a_step(self) -> bool:
        """An optimizer may step another. A step that raised has left its frame, but not on the stack."""
        return self._step_frame is not None and self._step_frame in dict(traceback.walk_stack(None))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._aside() or not self._follows(optimizer) or self._is_inside_a_step():
            return None
        self._step_frame, self._open = sys._getframe(1), None
        self._stepped = self._has_optimizer = True
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin_update(optimizer)
            return None

        def then_update() -> Any:
            """Lightning runs the passes in here. L-BFGS runs several, of which the first is followed."""
            loss = closure()
            if self._open is None and not self.recorder.closed:
                self._begin_update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], then_update, *args[2:]), kwargs
        return args, kwargs | {"closure": then_update}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._aside() and sys._getframe(1) is self._step_frame:
            self._step_frame = None
            self._end_update()

    def _update_by_hand(self) -> None:
        """With no optimizer to see, each backward pass counts as a step."""
        self._begin_update(None)
        self._end_update()

    def _begin_update(self, optimizer: Optimizer | None, skipped: bool = False) -> None:
        self.recorder.listen(False)
        with self.recorder.paused(), self.shield:
            groups = optimizer.param_groups if optimizer else [{"params": self._roots.parameters().values()}]
            parameters = [parameter for group in groups for parameter in group["params"]]
            if self.recorder.peeking:  # a compiled function hides the call of the model
                self._roots.adopt_holders_of(parameters)
                self.recorder.device = parameters[0].device
            if not self.passes and (loss := self.recorder.compiled_result) is not None:
                self.passes = [Pass(self._count, [(Constant(loss, computed=True), None)], loss)]
                self._count += 1
            self.recorder.compiled_result = None
            update = Update(
                optimizer, parameters, self.passes, self._used, clippings=self.side_calls.clippings
            )
            if self._engines.stepping is not None:
                self._engines.describe(update, list(self._roots.parameters().values()))
            elif self._scaler is not None:
                update.loss_scale = self._scaler.get_scale()
                update.skipped = skipped or bool(getattr(optimizer, "found_inf", False))
                if getattr(optimizer, "grad_scale", None) is not None:
                    update.gradient_scale = update.loss_scale
            self._note_conduct(update)
            self._open, self._used = update, True
            self._listener.before_update(update)
            if update.hold_back:
                update.drop_gradients()
        self._stop_if_asked()

    def _note_conduct(self, update: Update) -> None:
        conduct = self.conduct
        conduct.optimizer, conduct.parameters, conduct.shared = (
            update.optimizer,
            update.parameters,
            update.shared,
        )
        conduct.loss_scale, conduct.gradient_scale = update.loss_scale, update.gradient_scale
        conduct.calls_ddp = self.recorder.habits.calls_ddp
        conduct.clippings, self.side_calls.clippings = update.clippings, []
        conduct.line = calling_line(self._step_frame or sys._getframe(), "^step$|wrap|patched")

    def _end_update(self) -> None:
        update, self._open = self._open, None
        if update is None:
            return
        self.recorder.listen(False)
        with self.recorder.paused(), self.shield:
            self.passes, self._used = update.passes, True
            self._begun, self._updated = False, True
            self.recorder.end_update()
            self._listener.after_update(update)
        self._stop_if_asked()
        self.recorder.listen(self.recorder.listens_early)

    def _stop_if_asked(self) -> None:
        if self._listener.stop_with is not None and not self.recorder.busy:
            self.remove()
            raise self._listener.stop_with


def _described(done: Pass, losses: list[Tensor], scale: Tensor | None, fills_gradients: bool) -> Backward:
    line = calling_line(sys._getframe(), "backward")
    route = line, tuple((call.module, call.line) for call in done.tape.calls if call.module is not None)
    return Backward(done.number, losses, scale, line, route, done.tape.rows, fills_gradients)


def _is_optimized(roots: Roots) -> bool:
    """Whether an optimizer holds the model already."""
    weights = set(roots.parameters().values())
    optimizers = instances_of(Optimizer) if weights else []
    groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
    return any(not weights.isdisjoint(group["params"]) for group in groups)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _innermost(optimizer: Any) -> Optimizer:
    """Under the wrappers of accelerate and Lightning."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def leave_in_a_fork() -> None:
    """A fork inherits the patches, and what was being followed is not its own."""
    if Interception.current is not None and Interception.current.process != os.getpid():
        Interception.current.remove()


os.register_at_fork(after_in_child=leave_in_a_fork)
