"""Every attribute of torch that we replace, and the one way to replace it. Imports torch only on use."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from typing import Any, Self

_FOLLOWS = "torch has no hook by which to follow a user's loop here"
_ON_CPU = "a model's own CUDA autocast guards would ignore the CPU that stands in for the GPU"
_TF32 = "a recipe may switch TF32 on at every call, and each way to do so ends in one of these"

# Each attribute, and why it is replaced.
TARGETS = {
    "torch.nn.Module.__call__": "global hooks slow every module; a replay sends calls to the copy's modules",
    "torch.Tensor.backward": _FOLLOWS,
    "torch.autograd.backward": _FOLLOWS,
    "torch.autograd.grad": _FOLLOWS,
    "torch.optim.Optimizer.__init__": _FOLLOWS,
    "torch.amp.GradScaler.scale": _FOLLOWS,
    "torch.amp.GradScaler.step": _FOLLOWS,
    "torch.nn.utils.clip_grad._clip_grads_with_norm_": _FOLLOWS,
    "torch.nn.utils.clip_grads_with_norm_": _FOLLOWS,
    "torch.nn.utils.clip_grad.clip_grad_value_": _FOLLOWS,
    "torch.nn.utils.clip_grad_value_": _FOLLOWS,
    "torch.nn.Module.eval": _FOLLOWS,
    "torch.optim.lr_scheduler.LRScheduler.step": _FOLLOWS,
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter._process_data": _FOLLOWS,
    "torch.autograd.grad_mode.enable_grad.__enter__": "every way of checkpointing recomputes inside it",
    "torch.nn.Module.state_dict": "a resumed run is set against the step at which its checkpoint was made",
    "torch.compile": "a compiled function hides its ops, so it is noted whole, or left uncompiled",
    "torch.save": "it opens its file in C++, unseen by a script's mirror or by a replay",
    "torch.autocast.__enter__": "a replay must know of, and overrule, an autocast inside the step",
    "torch.autocast.__init__": _ON_CPU,
    "torch.is_autocast_enabled": _ON_CPU,
    "torch.set_autocast_enabled": _ON_CPU,
    "torch.get_autocast_dtype": _ON_CPU,
    "torch.get_autocast_gpu_dtype": _ON_CPU,
    "torch.set_autocast_dtype": _ON_CPU,
    "torch.amp.autocast_mode._cast": _ON_CPU,
    "torch._C._set_float32_matmul_precision": _TF32,
    "torch._C._set_cublas_allow_tf32": _TF32,
    "torch._C._set_cudnn_allow_tf32": _TF32,
    "torch._C._set_fp32_precision_setter": _TF32,
    "torch.backends.cudnn.allow_tf32.setter": _TF32,
    "torch.nn.functional.scaled_dot_product_attention": "no observer sees it inside MultiheadAttention",
    "torch.nn.functional.softmax": "no observer sees it inside MultiheadAttention",
    "torch.nn.Module.register_parameter": "a skeleton's parameters go to the meta device, but no buffer does",
    "torch.UntypedStorage.resize_": "FSDP frees and refills gathered weights this way, which is not an op",
    "torch.Tensor.record_stream": "fairscale calls it on any device, and a CPU has no streams",
    "torch.distributed.is_initialized": "a recipe that one rank builds or replays must see no other ranks",
    "torch.distributed.distributed_c10d._rank_not_in_group": "each collective asks it; a replay refuses them",
    "torch.distributed.fsdp._fully_shard._fully_shard._validate_module": (
        "torch 2.11 refuses every ModuleList, even one with a forward, as weight norm's is"
    ),
}

Replace = Callable[[Any], Callable[..., Any]]  # given the original, it makes the replacement


@cache
def _place(target: str) -> tuple[Any, str]:
    if target not in TARGETS:
        raise KeyError(f"{target} is not in the table of patches.")
    *path, name = target.split(".")
    owner: Any = None
    for depth, part in enumerate(path, 1):
        # Read statically, as the owner may be a descriptor.
        owner = inspect.getattr_static(owner, part, None) or import_module(".".join(path[:depth]))
    return owner, name


def current(target: str) -> Any:
    """What stands at a place of the table now."""
    return getattr(*_place(target))


class _Patch:
    def __init__(self, target: str, replace: Replace) -> None:
        self.owner, self.name = _place(target)
        self.original = original = current(target)
        self.inherited = self.name not in vars(self.owner)
        self.on = False
        replacement = replace(original)

        # Once another library has wrapped it, it cannot be taken out, and can only step aside.
        def ours(*args: Any, **kwargs: Any) -> Any:
            return (replacement if self.on else original)(*args, **kwargs)

        self.ours = wraps(original)(ours) if inspect.isfunction(original) else ours

    def switch(self, on: bool) -> None:
        self.on = on
        if getattr(self.owner, self.name) is not (self.original if on else self.ours):
            return
        if not on and self.inherited:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.ours if on else self.original)


class Patches:
    """Replaces attributes of the table, for a `with` or from `apply` to `remove`.

    `Patches({"torch.save": lambda save: my_save})`: each value gets the original, and returns what to call.
    """

    def __init__(self, replacements: Mapping[str, Replace]) -> None:
        self._replacements = replacements
        self._applied: list[_Patch] = []
        self._lifts = 0

    def apply(self) -> Self:
        if not self._applied:
            self._applied = [_Patch(target, replace) for target, replace in self._replacements.items()]
            self._switch(not self._lifts)
        return self

    def remove(self, *error: object) -> None:
        self._switch(False)
        self._applied = []

    __enter__, __exit__ = apply, remove

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Puts torch's own back for a while."""
        self._lifts += 1
        self._switch(False)
        try:
            yield
        finally:
            self._lifts -= 1
            self._switch(not self._lifts)

    def _switch(self, on: bool) -> None:
        for patch in self._applied:
            patch.switch(on)
