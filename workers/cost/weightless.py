"""Runs a model with no storage behind its weights and activations, so that only their sizes exist."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime.storage import operands
from ..runtime.tensors import map_tensors
from ..tap.ops import seeing_calls, seeing_ops
from ..wrapping.skeleton import replace_parameters
from ..wrapping.units import called_by_wrapper

aten = torch.ops.aten
_CPU = torch.device("cpu")
_DEVICE = torch.ops.prim.device.default
# Above so many elements, even a tensor that depends on no weight is fake.
_REAL_FLOATS = 2**22
_REAL_INTEGERS = 2**25
_CHOICES = (aten.topk.default, aten.argmax.default, aten.max.dim)
_IN_A_HEALTHY_RUN = {"isfinite": True, "isnan": False, "isinf": False}


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Outline":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


# The result of each op on tensors of given outlines. A process may trace many set-ups of one model.
_RESULTS: dict[tuple[Any, ...], _Outline] = {}


class Weightless:
    """What depends on a weight is fake. Labels, lengths, masks and LayerDrop's draws stay real."""

    def __init__(self, model: nn.Module, routes_evenly: bool = False) -> None:
        """With `routes_evenly`, a choice among scores picks each in turn, so that experts get equal loads."""
        self.routes_evenly = routes_evenly
        self.routed = False
        self.draw: float | None = None  # what each single uniform number comes out as, if it is fixed
        self.drew = False
        self.updating = False
        self._overwritten = WeakIdKeyDictionary()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        with self._fake_mode:
            replace_parameters(model, lambda parameter: torch.empty(parameter.shape, dtype=parameter.dtype))

    @contextmanager
    def running(self) -> Iterator[None]:
        with seeing_ops(self._run, on_shards=True, may_compile=False), seeing_calls(_answer):
            yield

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _DEVICE and isinstance(args[0], FakeTensor):  # three in four of all calls
            return func(*args) if args[0].fake_mode.in_kernel_invocation else args[0].fake_device
        if self._overwritten and not (func.is_view or func._schema.is_mutable):
            args = map_tensors(self._without_values, args)
        given = operands(*args, *kwargs.values())
        if any(isinstance(tensor, FakeTensor) for tensor in given):
            return self._with_fakes(func, args, kwargs)
        if (fake := self._too_large(func, args, kwargs, given)) is not None:
            return fake
        result = func(*args, **kwargs)
        if func.overloadpacket in (aten.rand, aten.uniform_) and result.dim() < 2 and self.draw is not None:
            self.drew = True
            result.fill_(self.draw)
        return result

    def _too_large(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        """The op's fake result, if the real one would be large or is a wrapper's buffer for weights."""
        if func.is_view or func._schema.is_mutable or func.namespace != "aten":
            return None
        sizes = [n for value in args if isinstance(value, list) for n in value if isinstance(n, int)]
        at_most = math.prod(tensor.numel() for tensor in given) * math.prod(sizes)
        for_weights = not given and called_by_wrapper()
        if at_most <= _REAL_FLOATS and not for_weights:
            return None
        try:
            with self._fake_mode:
                result = func(*args, **kwargs)
        except Exception:  # its size depends on values, which are at hand
            return None
        floats = 0 if for_weights else _REAL_FLOATS
        large = (t.numel() > (floats if t.is_floating_point() else _REAL_INTEGERS) for t in operands(result))
        return result if any(large) else None

    def _with_fakes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket is aten._ctc_loss:  # no shape rule, as it depends on the lengths
            frames, rows = args[0].shape[:2]
            return args[0].new_empty(rows), args[0].new_empty(rows, frames, 2 * int(max(args[3])) + 1)
        if func.overloadpacket is aten._ctc_loss_backward:
            return torch.empty_like(args[1])
        if func.overloadpacket.__name__ == "_grouped_mm":  # torch's shape rule takes only bf16
            self.routed = True
            return _grouped_product(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"))
        if self.routes_evenly and func in _CHOICES:
            return self._evenly(func, args, kwargs)
        if func is aten.index.Tensor:  # a real mask says how many values it picks
            return func(args[0], [part for index in args[1] for part in _positions(index)])
        if func is aten.masked_select.default and not isinstance(args[1], FakeTensor):
            return args[0].new_empty(int(args[1].expand(args[0].shape).sum()))
        if func is aten._local_scalar_dense.default and self.updating:
            return 1  # such as the gradient norm, which decides no tensor's size
        if func._schema.is_mutable and type(args[0]) is Tensor:
            # A real tensor cannot take fake values. It keeps its size, and from here on counts as fake.
            self._overwritten[args[0].untyped_storage()] = True
            return args[0]
        return self._shaped(func, args, kwargs)

    def _evenly(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Real indices in place of the fake ones, so that whatever is selected by them has a size."""
        result = func(*args, **kwargs)
        indices = result if isinstance(result, Tensor) else result[1]
        picks = args[1] if func is aten.topk.default else 1
        choices = args[0].numel() * picks // max(indices.numel(), 1)
        self.routed = True
        in_turn = (torch.arange(indices.numel()) % max(choices, 1)).view(indices.shape)
        return in_turn if isinstance(result, Tensor) else (result[0], in_turn)

    def _shaped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A deep model repeats the same few ops, and FakeTensor's own cache takes several times as long."""
        mode, given = self._fake_mode, operands(*args, *kwargs.values())
        plain = func.namespace == "aten" and all(tensor.layout is torch.strided for tensor in given)
        if plain and func._schema.is_mutable and not func._schema.returns:
            return None  # such as an optimizer's ops on lists, which change no size
        if not plain or func._schema.is_mutable:
            return func(*args, **kwargs)
        if (func.is_view or func is aten._unsafe_view.default) and len(given) == 1:
            with in_kernel_invocation_manager(mode):
                view = func(*args, **kwargs)
            return map_tensors(lambda meta: FakeTensor(mode, meta, _CPU), view)
        key = (func, _signature(args), *kwargs, _signature(kwargs.values()))
        if known := _RESULTS.get(key):
            return FakeTensor(mode, torch.empty_strided(*known[:2], dtype=known.dtype, device="meta"), _CPU)
        result = func(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.layout is torch.strided:
            storages = [tensor.untyped_storage() for tensor in given]
            if not any(result.untyped_storage() is storage for storage in storages):
                _RESULTS[key] = _Outline.of(result)
        return result

    def _without_values(self, tensor: Tensor) -> Tensor:
        if (
            type(tensor) is not Tensor
            or tensor.is_sparse
            or tensor.untyped_storage() not in self._overwritten
        ):
            return tensor
        with self._fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _answer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if args and isinstance(args[0], FakeTensor):
        # A model may check its activations for inf and NaN, as BART does in fp16.
        if name in _IN_A_HEALTHY_RUN:
            return torch.tensor(_IN_A_HEALTHY_RUN[name]).expand(args[0].shape)
        # FSDP cuts each weight into a piece for each rank. One view can stand for all the equal ones.
        if name == "chunk" and len(args) == 2 and not kwargs.get("dim") and called_by_wrapper():
            size = -(-len(args[0]) // args[1])
            whole, rest = divmod(len(args[0]), size)
            return (args[0][:size],) * whole + ((args[0][:rest],) if rest else ())
    return func(*args, **kwargs)


def _signature(values: Iterable[Any]) -> tuple[Any, ...]:
    """All that an op's result can take its size and dtype from. 1 and 1.0 are equal, so types count too."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            found.append(_signature(value))
        else:
            found.append((type(value), value))
    return tuple(found)


def _positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    real_mask = index is not None and index.dtype is torch.bool and not isinstance(index, FakeTensor)
    return index.nonzero(as_tuple=True) if real_mask and index is not None else (index,)


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    """A 2-D side holds all groups, one after another."""
    shape = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        shape.insert(0, len(left) if offsets is None else len(offsets))
    return left.new_empty(shape) if isinstance(left, FakeTensor) else right.new_empty(shape)
