"""The predicted time of a product in 8 or 4 bits, on a GPU that has the format, with compiled casts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernels:
    speed: float  # of the product itself, over bf16's
    cast_bytes: float  # read and written for each element of an operand
    casts: int  # kernels that quantise the two operands
    capability: tuple[int, int]  # the least that has them
    hardware: str


# An operand is read for its peak, read again, and written in two layouts that serve two products: 3 bytes.
# Tensorwise runs at the data sheets' rate. Rowwise and mxfp8 are fitted to torchao's Llama-3-8B runs.
KERNELS = {
    "fp8-tensorwise": Kernels(2.0, 3.0, 4, (8, 9), "Ada, Hopper or Blackwell"),
    "fp8-rowwise": Kernels(1.5, 3.5, 4, (8, 9), "Ada, Hopper or Blackwell"),
    "mxfp8": Kernels(1.8, 3.0, 2, (10, 0), "Blackwell"),
    "nvfp4": Kernels(3.0, 3.5, 4, (10, 0), "Blackwell"),  # a guess: there is no run to fit it to
}


def lacking(mode: str, gpu: str, capability: tuple[int, int]) -> str | None:
    """Why that GPU cannot run the mode, if it cannot."""
    kernels = KERNELS.get(mode)
    if kernels is None or capability >= kernels.capability:
        return None
    return f"{gpu} has no hardware for {mode}, which needs a GPU of the {kernels.hardware} generation."


def seconds(
    mode: str, shape: tuple[float, float, float], in_bf16: float, bandwidth: float, launch: float
) -> float:
    """Of one product of (rows, inner, columns), which takes `in_bf16` seconds unquantised.

    The casts grow with a product's edges and the gain with its volume, so a small layer gets slower.
    """
    (rows, inner, columns), kernels = shape, KERNELS[mode]
    casting = kernels.cast_bytes * (rows + columns) * inner / bandwidth + kernels.casts * launch
    return in_bf16 / kernels.speed + casting
