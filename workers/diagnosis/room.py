"""How much memory a replay may take: all it needs, a budget beyond which it is paged to disk, or none."""

import shutil
import tempfile

from ..runtime import free_memory
from ..runtime.subject import Subject
from ..runtime.tensors import local, size_in_bytes

_TOO_SMALL_TO_MATTER = 2**20  # parameters
# Bytes for each trained and each frozen weight: the weights and gradients of two passes, and their copies.
_ON_THE_DEVICE, _ON_THE_HOST = (12, 8), (32, 16)
_ACTIVATIONS = 4  # times the run's own: twice as wide in fp32, and twice for the backward pass
_BUDGET_SHARE, _AT_ONCE = 1 / 4, 6  # of the room that a pager may fill; the tensors that one op may hold


def budget_for_a_replay(subject: Subject, sharers: int) -> int | None:
    """None where it needs no paging. `sharers` replay on this host. Raises MemoryError, with the reason."""
    parallel, device = subject.parallel, subject.ranks.device
    weights = list(parallel.parameters.values())
    sizes = [max(weight.numel(), local(weight).numel() * parallel.shards) for weight in weights]
    activations = _ACTIVATIONS * subject.activation_bytes

    def needed(per_weight: tuple[int, int]) -> int:
        return sum(size * per_weight[not w.requires_grad] for size, w in zip(sizes, weights, strict=True))

    host, on_the_host = free_memory.on_the_host() // sharers, needed(_ON_THE_HOST)
    if device.type == "cuda":
        card = free_memory.on_the_card(device)
        fits, room = on_the_host < host and needed(_ON_THE_DEVICE) + activations < card, min(host, card)
    else:
        fits, room = on_the_host + activations < host, host
    # A trial on CPUs stands for GPUs, none of which is meant to hold the whole model.
    emulated_shards = parallel.shards > 1 and not subject.is_live and device.type == "cpu"
    if emulated_shards and sum(sizes) >= _TOO_SMALL_TO_MATTER:
        return size_in_bytes(weights)
    if fits:
        return None
    budget, spill = int(_BUDGET_SHARE * room), tempfile.gettempdir()
    largest = max(4 * max(sizes, default=0), subject.activation_bytes // 2, 1)
    disk = 0 if free_memory.is_in_memory(spill) else shutil.disk_usage(spill).free // sharers
    if room < _AT_ONCE * largest or disk < 2 * (on_the_host + activations):
        raise MemoryError(
            f"A replay needs about {(on_the_host + activations) / 1e9:.2g} GB. There is room for "
            f"{room / 1e9:.2g} GB, and too little to page it through {spill}."
        )
    return budget
