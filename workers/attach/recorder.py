"""Records a loop's forward passes as it runs. Inside the model it is switched off, and so costs nothing."""

import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnosis.source_lines import model_line
from ..runtime import randomness
from ..runtime.tensors import HALF, local, map_tensors, tensors_in
from ..tap.ops import keep_underneath, seeing_calls
from .custom_functions import running_function
from .kept_inputs import KeptInputs
from .models import Roots, is_compiled, is_ddp, is_passage, shares_buffers, unwrapped
from .tape import HOLE, Call, Constant, Output, Source, outputs_of, results_of

_NO_TENSOR_RESULTS = frozenset(
    ["__set__", "size", "dim", "numel", "item", "tolist", "__len__", "__hash__", "__bool__", "register_hook"]
)
_INSPECTIONS = frozenset(["item", "__float__", "isnan", "isinf", "isfinite"])
_VIEWING_PROPERTIES = frozenset(["T", "mT", "H", "mH", "data", "real", "imag"])
_RANDOM = re.compile(
    r"rand|dropout|gumbel|bernoulli|normal_?$|multinomial|poisson|uniform|exponential|gamma|attention"
)
_WRITING = re.compile(r"[^_]_$|^__(setitem|i(add|sub|mul|truediv))__$")
_SOFTMAXES = ("cross_entropy", "log_softmax")
_MOST_CALLS = 100_000  # with no backward pass, as in an evaluation that keeps its graphs
_MOST_WITHOUT_GRADIENT = 16  # calls of the model between two updates, as of a target network
_MOST_SEARCHES = 32  # fruitless ones, for a tensor among the modules' attributes


@dataclass(slots=True)
class _Known:
    tensor: weakref.ref[Tensor]
    source: Output | Constant
    version: int


@dataclass
class Habits:
    """What the loop's calls showed of its precision."""

    autocast: torch.dtype | None = None
    inner_autocast: bool = False  # the model's own code turns it on
    counts_ops: bool = False  # a dispatch mode runs in the model, as for selective checkpointing
    compiles: bool = False
    under_ddp: bool = False  # which gives every rank the buffers of the first
    calls_ddp: bool = False  # and not only the module inside it
    under_deepspeed: bool = False  # whose engine makes the updates
    copied_from: torch.dtype | None = None  # the format of the weights of which it updates fp32 copies
    captures: bool = False  # a CUDA graph, whose replays run no Python


class Recorder:
    """It listens to torch's functions from the first call of the model to the backward pass."""

    def __init__(
        self,
        roots: Roots,
        shield: AbstractContextManager[Any],
        before_call: Callable[[], None],
        around_call: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """`shield` goes around each piece of our own work, and swallows its errors."""
        self._observer, self.inputs = seeing_calls(self._see), KeptInputs()
        self.thread = threading.get_ident()  # that trains
        self.habits = Habits()
        self.busy = False  # in the model, in a backward pass, or in work of our own
        self.listening = False
        self.closed = False
        self.listens_early = False  # the loop may compute with weights before it calls a module
        self.peeking = True  # at the modules inside the model, until the first update
        # The call that raised, and the error's id. The error itself would hold the pass's memory.
        self.failed: tuple[Call, int] | None = None
        self.compiled_result: Tensor | None = None  # of a compiled function, which may hide a backward pass
        self.inspected: tuple[Output, Tensor] | None = None  # a loss that the loop looked at before backward
        self.device = torch.device("cpu")
        self._roots, self._shield = roots, shield
        self._before_call, self._around_call = before_call, around_call
        self._known: dict[int, _Known] = {}
        self._frozen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._order, self._update = count(), 0
        self._calls = self._without_gradient = self._searches = 0
        self._module_calls: deque[Call] = deque(maxlen=16)
        self._writes: deque[Call] = deque(maxlen=1024)
        self._functions: dict[int, Call] = {}  # custom ones, by the number of their autograd node
        self._dtype_read: Output | None = None
        self._weights: tuple[int, set[int]] = (0, set())

    def listen(self, on: bool) -> None:
        on = on and not self.closed
        if on != self.listening:
            self.listening = on
            keep_underneath(self._observer, on)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self.busy:
            yield
            return
        listening, self.busy = self.listening, True
        self.listen(False)
        try:
            yield
        finally:
            self.busy = False
            self.listen(listening)

    def peek(self, module: nn.Module) -> None:
        if self._module_calls and self._roots.holds(module) and torch._C._current_graph_task_id() < 0:
            if not self._module_calls[-1].autocast and torch.is_autocast_enabled(self.device.type):
                self.habits.autocast = torch.get_autocast_dtype(self.device.type)
                self.habits.inner_autocast = True
            self.habits.counts_ops |= torch._C._len_torch_dispatch_stack() > 0

    def call_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a module that is called from outside any other."""
        call, see_through = None, False
        with self.paused(), self._shield:
            inner = unwrapped(module)
            self.habits.calls_ddp |= self.peeking and any(map(is_ddp, module.modules()))
            if is_passage(module):
                see_through = True
            elif self._is_trained(inner):
                if self.peeking:  # it may have been compiled before anyone watched
                    self.habits.compiles |= any(map(is_compiled, module.modules()))
                    self.habits.under_ddp |= any(map(shares_buffers, module.modules()))
                call = self._module_call(inner, args, kwargs)
            elif torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in((args, kwargs))):
                # A loss module or a frozen one is no part of the model, so its ops are recorded one by one.
                see_through = inner is module and module._compiled_call_impl is None
                call = None if see_through else self._note(inner, None, args, kwargs, random=True)
        return run(*args, **kwargs) if see_through else self._opaque(call, run, args, kwargs)

    def call_compiled(self, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a compiled function, which a replay calls uncompiled. It may hold the model."""
        call = None
        with self.paused(), self._shield:
            if torch.is_grad_enabled():
                self._before_call()
                call = self._note(function, None, args, kwargs, random=True)
        result = self._opaque(call, run, args, kwargs)
        if call is not None:
            with self.paused(), self._shield:
                scalars = (
                    each for each in outputs_of(result) if each.numel() == 1 and each.is_floating_point()
                )
                self.compiled_result = next(scalars, torch.zeros(())).detach().reshape(())
        return result

    def _opaque(self, call: Call | None, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        measured = call is not None and call.module is not None and call.with_gradient
        with self.paused():
            try:
                with self._measuring() if measured else nullcontext():
                    result = run(*args, **kwargs)
            except Exception as error:
                self.failed = None if call is None else (call, id(error))
                raise
            if call is not None:
                with self._shield:
                    self._made(call, outputs_of(result))
        if call is not None and call.with_gradient:
            self.listen(True)
        return result

    def _measuring(self) -> ExitStack:
        stack = ExitStack()
        with self._shield:
            stack.enter_context(self._around_call())
        return stack

    def _is_trained(self, module: nn.Module) -> bool:
        if not self._roots.holds(module) and module not in self._frozen and torch.is_grad_enabled():
            if any(parameter.requires_grad for parameter in module.parameters()):
                self._roots.adopt(module)
            if not self._roots.holds(module) and next(module.parameters(), None) is not None:
                self._frozen.add(module)
        return self._roots.holds(module)

    def forget_models(self) -> None:
        self._roots.forget()
        self._frozen.clear()
        self._known.clear()
        self.peeking = True

    def _module_call(self, module: nn.Module, args: Any, kwargs: Any) -> Call | None:
        if torch.is_grad_enabled():
            weight = next(module.parameters(), None) if self.peeking else None
            self.device = self.device if weight is None else weight.device
            self._before_call()
        else:
            self._without_gradient += 1
            evaluating = not module.training or torch.is_inference_mode_enabled()
            if evaluating or self._without_gradient > _MOST_WITHOUT_GRADIENT:
                return None
        call = self._note(None, module, args, kwargs, random=True)
        if "_original_forward" in vars(module) and (dtype := _accelerates_autocast()):
            call.autocast, call.widens, self.habits.autocast = True, True, dtype
        self._module_calls.append(call)
        return call

    def stands_aside(self) -> bool:
        """Whether a call is none of the loop's own, or one at which nothing may be read or copied."""
        if torch.compiler.is_compiling() or self.busy or self.closed or threading.get_ident() != self.thread:
            return True
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self.habits.captures |= capturing
        return capturing

    def _see(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.stands_aside():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if (
            name in _INSPECTIONS
            and args
            and (output := self._output(args[0]))
            and output.flows
            and args[0].numel() == 1
        ):
            self.inspected = output, local(args[0].detach())
        if name in _NO_TENSOR_RESULTS:
            return func(*args, **kwargs)
        if name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWING_PROPERTIES:
            result = func(*args)
            if isinstance(result, torch.dtype):
                self._dtype_read = self._output(args[0])
            return result
        self.busy, call = True, None
        try:
            with self._shield:
                call = self._function_call(func, name, args, kwargs)
            with self._measuring() if call and name in _SOFTMAXES else nullcontext():
                result = func(*args, **kwargs)
            if call is not None:
                with self._shield:
                    self._made(call, results_of(func, args, result))
            return result
        except Exception as error:
            self.failed = None if call is None else (call, id(error))
            raise
        finally:
            self.busy = False

    def _function_call(self, function: Any, name: str, args: Any, kwargs: Any) -> Call | None:
        read, self._dtype_read = self._dtype_read, None
        if read and not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            read = None
        given = list(tensors_in((args, kwargs)))
        learns = any(tensor.requires_grad for tensor in given)
        if learns and not torch.is_grad_enabled():
            learns = False
            self._note_custom_function()
        if name in ("__get__", "detach"):  # of a weight, as in an update by hand, these start no forward pass
            learns = learns and name != "detach" and function.__self__.__name__ != "data"
        if not (learns or read or any(map(self._output, given))) or torch.is_inference_mode_enabled():
            return None
        call = self._note(function, None, args, kwargs, random=bool(_RANDOM.search(name)))
        call.dtype_from = read
        if _WRITING.search(name):
            self._writes.append(call)
        return call

    def _note_custom_function(self) -> None:
        """torch does not announce one, but the ops inside it have it among their callers."""
        node = torch.autograd._get_sequence_nr() - 1
        if node in self._functions or (running := running_function()) is None:
            return
        kind, args, frame = running
        if not any(map(callable, args)):  # a reentrant checkpoint would run the loop's own model
            call = self._functions[node] = self._note(kind.apply, None, args, {}, random=True)
            call.with_gradient, call.line = True, model_line(frame)

    def _note(self, function: Any, module: nn.Module | None, args: Any, kwargs: Any, random: bool) -> Call:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            self._known.clear()
            self._functions.clear()
            self._calls = 0
        sources: list[Source] = []
        after: list[Call] = []

        def hole(tensor: Tensor) -> Tensor:
            sources.append(self.source_of(tensor, after))
            return HOLE

        arguments = map_tensors(hole, (args, kwargs))
        autocast = torch.is_autocast_enabled(self.device.type)
        if autocast:
            self.habits.autocast = torch.get_autocast_dtype(self.device.type)
        born = min(
            (source.call.born for source in sources if isinstance(source, Output)), default=self._update
        )
        line, with_gradient = model_line(sys._getframe()), torch.is_grad_enabled()
        state = randomness.capture(self.device) if random else None
        order = next(self._order)
        return Call(
            order,
            function,
            module,
            arguments,
            sources,
            line,
            with_gradient,
            autocast,
            born,
            state,
            after=after,
        )

    def _made(self, call: Call, outputs: list[Tensor]) -> None:
        for index, tensor in enumerate(outputs):
            if not isinstance(tensor, nn.Parameter) and not tensor.is_inference():
                self._remember(tensor, Output(call, index, tensor.requires_grad))

    def _remember(self, tensor: Tensor, source: Output | Constant) -> None:
        reference = weakref.ref(tensor, partial(self._known.pop, id(tensor)))
        self._known[id(tensor)] = _Known(reference, source, tensor._version)

    def _output(self, tensor: Tensor) -> Output | None:
        known = self._known.get(id(tensor))
        return known.source if known and isinstance(known.source, Output) else None

    def alias(self, new: Tensor, old: Tensor) -> None:
        """A scaled loss stands for the loss, as a replay applies a scale of its own."""
        self._remember(new, self.source_of(old, []))  # type: ignore[arg-type]

    def source_of(self, tensor: Tensor, after: list[Call]) -> Source:
        """Adds to `after` the calls whose side effects the tensor shows."""
        known = self._known.get(id(tensor))
        # A custom autograd function makes its result without a gradient, and gives it one afterwards.
        if known and (tensor.grad_fn is None or getattr(known.source, "flows", False)):
            if known.version != tensor._version:
                after += self._writes
            return known.source
        if isinstance(tensor, nn.Parameter):
            if self._weights[0] != self._roots.version:
                self._weights = self._roots.version, set(map(id, self._roots.parameters().values()))
            if id(tensor) in self._weights[1]:
                return tensor
            return Constant(tensor.detach(), tensor.requires_grad, is_weight=True)
        if tensor.grad_fn is not None:
            call = self._functions.get(tensor.grad_fn._sequence_nr()) if self._functions else None
            if call is None:
                return self._computed(tensor)
            if kind := getattr(tensor.grad_fn, "_forward_cls", None):  # classes may share their forward
                call.function = kind.apply
            return Output(call, tensor.output_nr)
        constant = Constant(self.inputs.keep(tensor), tensor.requires_grad)
        if tensor.requires_grad:  # a gradient may be asked for with respect to it
            self._remember(tensor, constant)
        return constant

    def _computed(self, tensor: Tensor) -> Source:
        """A tensor with a history that was not recorded. A module may have kept it, like a router's loss."""
        module, read = self._kept_by_a_module(tensor) or (None, _hand_on)
        sources: list[Source] = []
        if module is None:
            sources = [Constant(self.inputs.keep(tensor), computed=True)]
        arguments: Any = ((HOLE,) * len(sources), {})
        call = Call(next(self._order), read, module, arguments, sources, "", True, False, self._update)
        call.after = list(self._module_calls)
        return Output(call, 0)

    def _kept_by_a_module(self, tensor: Tensor) -> tuple[nn.Module, Callable[..., Any]] | None:
        if self._searches >= _MOST_SEARCHES or not self._module_calls:
            return None
        for module in self._roots.names:
            for key, value in vars(module).items():
                for index, kept in enumerate(tensors_in(value) if value is not None else ()):
                    if kept is tensor:
                        self._searches = 0
                        return module, partial(_attribute, key=key, index=index)
        self._searches += 1
        return None

    def unspent(self) -> list[tuple[Output, Tensor]]:
        """The results that are still alive, and still wait for a backward pass."""
        known = [(entry.source, entry.tensor()) for entry in list(self._known.values())]
        return [
            (source, tensor)
            for source, tensor in known
            if isinstance(source, Output) and source.flows and not source.call.spent and tensor is not None
        ]

    def end_pass(self, ends: list[Source]) -> None:
        waiting = list(ends)
        while waiting:
            source = waiting.pop()
            if isinstance(source, Output) and source.flows and not source.call.spent:
                source.call.spent = True
                waiting += source.call.sources
            elif isinstance(source, Constant) and source.computed:
                self.listens_early = True
        self._calls, self.failed, self.inspected = 0, None, None
        self._module_calls.clear()
        self._writes.clear()
        self._functions.clear()

    def end_update(self) -> None:
        """Keeps only what the next update may use, as a generator's output outlives its critic's update."""
        kept = {id(tensor): source for source, tensor in self.unspent() if source.call.born == self._update}
        self.listens_early |= any(source.call.module is not None for source in kept.values())
        for key in self._known.keys() - kept.keys():
            self._known.pop(key, None)
        self._update += 1
        self._without_gradient, self.peeking = 0, False


def _hand_on(tensor: Tensor) -> Tensor:
    return tensor


def _attribute(module: nn.Module, key: str, index: int) -> Tensor:
    return list(tensors_in(vars(module)[key]))[index]


def _accelerates_autocast() -> torch.dtype | None:
    state = sys.modules.get("accelerate.state")
    mixed = state.AcceleratorState._shared_state.get("_mixed_precision") if state else None
    return dict(zip(("fp16", "bf16"), HALF, strict=True)).get(mixed or "")
