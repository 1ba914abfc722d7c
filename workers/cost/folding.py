"""Makes a deep model quick to trace: of blocks that are alike, one runs and stands for the others."""

import copy
from collections import defaultdict
from collections.abc import Hashable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..runtime.tensors import tensors_in
from ..schema.spec import Spec

_PLAIN = (bool, int, float, str, type(None))
_FEWEST_BLOCKS = 4  # the first and the last always run, as their neighbours differ


class NotAlike(Exception):
    """Blocks that were built alike turned out to get or give tensors of other sizes."""


def _shapes(given: Any, returned: Any) -> list[list[tuple[int, ...]]]:
    return [[tuple(tensor.shape) for tensor in tensors_in(value)] for value in (given, returned)]


class _Stack:
    """What the blocks of one list have just been given, and have returned."""

    def __init__(self) -> None:
        self.output: Any = None
        self.shapes: dict[nn.Module, object] = {}

    def follow(self, block: nn.Module, keeps_output: bool) -> None:
        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            self.output = None

        def leave(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            self.shapes[block] = _shapes((args, kwargs), output)
            self.output = output if keeps_output else None

        block.register_forward_pre_hook(enter, with_kwargs=True)
        block.register_forward_hook(leave, with_kwargs=True)


class _Skipped(nn.Module):
    """Stands in a block's place, has no weights, and returns what the block before it did."""

    def __init__(self, block: nn.Module, like: nn.Module, stack: _Stack) -> None:
        super().__init__()
        vars(self).update(_block=block, _like=like, _stack=stack)  # past nn.Module, which would adopt them

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._stack.output
        if output is None or _shapes((args, kwargs), output) != self._stack.shapes.get(self._like):
            raise NotAlike
        return output

    __call__ = forward  # past the hooks and methods that wrappers put on an instance


def can_fold(spec: Spec) -> bool:
    """Not where a wrapper's buffers span several blocks, or its backward pass runs apart from autograd's."""
    wrap = spec.wrap
    return wrap.backend == "torch" and (wrap.shard != "fsdp" or wrap.policy == "block")


def folded(model: nn.Module, blocks: list[nn.Module], spec: Spec) -> tuple[nn.Module, dict[nn.Module, int]]:
    """A copy without the repeated blocks, and how many blocks each one that is left stands for."""
    stacks = _kinds(model, blocks, spec)
    skipped = [members[i] for members, kinds in stacks.items() for kind in kinds for i in kind[1:]]
    copied: dict[int, Any] = {id(block): block for block in skipped}  # so that deepcopy passes over them
    model = copy.deepcopy(model, copied)
    stands_for: dict[nn.Module, int] = {}
    for original, kinds in stacks.items():
        members, stack = copied[id(original)], _Stack()
        for first, *others in kinds:
            stands_for[members[first]] = 1 + len(others)
            for index in others:
                members[index] = _Skipped(members[index], members[first], stack)
        for block, following in zip(members, [*list(members)[1:], None], strict=True):
            if not isinstance(block, _Skipped):
                stack.follow(block, keeps_output=isinstance(following, _Skipped))
    return model, stands_for


def _kinds(model: nn.Module, blocks: list[nn.Module], spec: Spec) -> dict[nn.ModuleList, list[list[int]]]:
    """For each list of blocks, the places of those that are built and treated alike."""
    names = {module: name for name, module in model.named_modules()}
    every, place = spec.wrap.checkpoint_every, {block: index for index, block in enumerate(blocks)}
    globs = [g for key, value in vars(spec).items() if key.endswith(("_modules", "_buffers")) for g in value]
    found = {}
    for members in names:
        if not isinstance(members, nn.ModuleList) or len(members) < _FEWEST_BLOCKS:
            continue
        if not all(block in place for block in members) or _shares_weights(model, members):
            continue
        kinds: dict[Hashable, list[int]] = defaultdict(list)
        # The backward pass may end in the first block that trains, which then works unlike its like.
        first_trained = next((b for b in members if any(p.requires_grad for p in b.parameters())), None)
        for index, build in list(enumerate(_builds(members)))[1:-1]:
            block = members[index]
            checkpointed = bool(every) and place[block] % every == 0
            kinds[build, checkpointed, block is first_trained, _matches(block, names[block], globs)].append(
                index
            )
        found[members] = list(kinds.values())
    return found


def _shares_weights(model: nn.Module, members: nn.ModuleList) -> bool:
    own = set(members.parameters())
    uses = sum(parameter in own for _, parameter in model.named_parameters(remove_duplicate=False))
    return uses > len(own) or len(set(members)) < len(members)


def _builds(members: nn.ModuleList) -> list[Hashable]:
    """Each block's classes, weights and settings, but those that no two share, such as its own number."""
    found = []
    for block in members:
        facts: dict[str, Hashable] = {}
        for name, module in block.named_modules():
            settings = {key: value for key, value in vars(module).items() if isinstance(value, _PLAIN)}
            facts |= {f"{name}.{key}": value for key, value in settings.items()}
        found.append(facts)
    numbering = {key for key in found[0] if len({facts.get(key) for facts in found}) == len(found)}
    return [
        (
            tuple(type(module) for module in block.modules()),
            tuple((p.shape, p.dtype, p.requires_grad) for p in block.parameters()),
            tuple(item for item in facts.items() if item[0] not in numbering),
        )
        for block, facts in zip(members, found, strict=True)
    ]


def _matches(block: nn.Module, name: str, globs: list[str]) -> Hashable:
    """Which of the block's parts each glob of the spec names."""
    if not globs:
        return ()
    named = (*block.named_modules(), *block.named_buffers(), *block.named_parameters())
    parts = [f".{part}" if part else "" for part, _ in named]
    return tuple((glob, part) for glob in globs for part in parts if fnmatchcase(name + part, glob))
