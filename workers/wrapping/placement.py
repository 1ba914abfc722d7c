"""The dimension on which FSDP2 splits a weight. It needs torch alone, as `export` prints it."""

from torch import Tensor
from torch.distributed.tensor import Shard

MOST_PADDING = 1 / 8  # less is not worth the copy that FSDP2 makes to gather along another dimension


def placement(weight: Tensor, ranks: int) -> Shard:
    """Splits the first dimension, unless it is too short to share out, as eight experts are over 64 ranks."""
    rows = weight.size(0)
    even = [dim for dim in range(1, weight.dim()) if weight.size(dim) % ranks == 0]  # FSDP2 pads no other
    return Shard(even[0] if even and -rows % ranks > MOST_PADDING * rows else 0)
