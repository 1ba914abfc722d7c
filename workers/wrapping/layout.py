"""Which modules are checkpointed and which become FSDP units. Decides only; wraps nothing."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from torch import nn

from ...errors import CannotRun
from ..precision.islands import contains, is_container
from ..schema.spec import Wrap
from ..schema.wrap_rules import idle_keys

_NO_BLOCKS = "the model has no ModuleList and the recipe names none in blocks()"


@dataclass(frozen=True)
class Layout:
    blocks: list[str]
    checkpointed: list[str]
    units: list[str]  # innermost first; the root, always a unit under FSDP, is left out
    warnings: list[str]
    shared: list[str] = field(default_factory=list)  # parameters that a unit leaves to the root

    def nests_backward(self, wrap: Wrap) -> bool:
        """fairscale's checkpoint runs its own backward, so no hook can tell when a gradient is complete."""
        return wrap.backend == "fairscale" and bool(self.checkpointed)


def lay_out(model: nn.Module, blocks: list[nn.Module], wrap: Wrap) -> Layout:
    names = {module: name for name, module in model.named_modules()}
    if any(block not in names for block in blocks):
        raise ValueError("blocks() returned a module that is not part of the model")
    found = [names[block] for block in blocks]
    every = wrap.checkpoint_every
    if every and not found:
        raise CannotRun(f"There is no block to checkpoint: {_NO_BLOCKS}.")
    checkpointed = found[::every] if every else []
    if wrap.shard != "fsdp":
        return Layout(found, checkpointed, [], idle_keys(wrap))

    def size(name: str) -> int:
        return sum(parameter.numel() for parameter in model.get_submodule(name).parameters())

    wanted = []
    if wrap.policy != "root":
        least = wrap.min_params if wrap.policy == "size" else 0
        wanted = [name for name in found if name in checkpointed or size(name) >= least]
        wanted += [name for name in _stacks(model, found) if size(name) >= least]
    entangled = _entangled(model)

    def can_be_unit(name: str) -> bool:
        """A block can leave what it shares to the root, if that is in a submodule and is not all it has."""
        if name not in entangled:
            return bool(name and size(name))
        module, shared = model.get_submodule(name), entangled[name]
        direct = shared.intersection(module.parameters(recurse=False))
        return name in found and not direct and any(p not in shared for p in module.parameters())

    units = list(filter(can_be_unit, dict.fromkeys(wanted)))
    left = {parameter for name in units for parameter in entangled.get(name, ())}
    units += [name for name in _other_dtypes(model, entangled, wrap) if name not in units]
    warnings = idle_keys(wrap)
    if wrap.policy != "root" and not set(units) & set(found):
        why = (
            "each shares its parameters"
            if wanted
            else f"none has wrap.min_params={wrap.min_params:,} parameters"
        )
        warnings.append(f"wrap.policy={wrap.policy} matches no block: {why if found else _NO_BLOCKS}.")
    shared = [name for name, parameter in model.named_parameters() if parameter in left]
    return Layout(found, checkpointed, sorted(units, key=lambda name: -name.count(".")), warnings, shared)


def _stacks(model: nn.Module, blocks: list[str]) -> list[str]:
    """The modules that each run a list of blocks, such as an encoder and a decoder, if there are several."""
    stacks = []
    for name in blocks:
        parent = name.rpartition(".")[0]
        while parent and is_container(model.get_submodule(parent)):
            parent = parent.rpartition(".")[0]
        stacks.append(parent)
    return [name for name in dict.fromkeys(stacks) if name] if len(set(stacks)) > 1 else []


def _entangled(model: nn.Module) -> dict[str, set[nn.Parameter]]:
    """The modules that hold half a tie, each with its tied parameters, which must stay in one unit."""
    owners = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter].append(name.rpartition(".")[0])
    halves = {
        name: {p for p in module.parameters() if not all(contains(name, owner) for owner in owners[p])}
        for name, module in model.named_modules()
    }
    return {name: tied for name, tied in halves.items() if tied}


def _other_dtypes(model: nn.Module, entangled: Container[str], wrap: Wrap) -> list[str]:
    """A unit holds one dtype, so fp32 modules among 16-bit weights become units of their own."""
    # FSDP2 takes frozen weights of any dtype, so fp32 adapters on a 16-bit base need no units.
    counted = [p for p in model.parameters() if p.requires_grad or wrap.backend != "torch"]
    if len({parameter.dtype for parameter in counted}) <= 1:
        return []
    found = fp32_parts(model)
    for name in found:
        if name in entangled:
            raise CannotRun(f"FSDP holds one dtype in a unit, but {name} is fp32 and tied to another module.")
    return found


def fp32_parts(model: nn.Module) -> list[str]:
    """The names of the outermost modules that hold no 16-bit weight."""
    found: list[str] = []
    for name, module in model.named_modules():
        wide = [parameter.element_size() > 2 for parameter in module.parameters()]
        if wide and all(wide) and not is_container(module) and not any(contains(o, name) for o in found):
            found.append(name)
    return found


def draw(model: nn.Module, layout: Layout, wrap: Wrap) -> list[str]:
    """The wrapped modules as an indented tree, with the outermost wrapper named first."""
    recompute = "checkpoint+offload" if wrap.offload_activations else "checkpoint"
    shown = {*layout.units, *layout.checkpointed}
    lines = []
    for name, module in model.named_modules():
        if name and name not in shown:
            continue
        wrappers = []
        if name in layout.units:
            wrappers.append("FSDP")
        if name in layout.checkpointed:
            wrappers.append(recompute)
        if wrap.order == "outside":
            wrappers.reverse()
        if not name and wrap.shard != "none":
            wrappers.insert(0, wrap.shard.upper())
        depth = sum(contains(outer, name) for outer in shown) if name else 0
        count = sum(parameter.numel() for parameter in module.parameters())
        label = f"[{' > '.join(wrappers)}] " if wrappers else ""
        lines.append(f"{'  ' * depth}{name or type(model).__name__} {label}{count:,} parameters")
    lines += [f"{name} is shared, so it stays in the root's unit." for name in layout.shared]
    return lines + layout.warnings
