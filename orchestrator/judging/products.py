"""What the products of a quantised trial say: which layers cannot take its mode, and why."""

from statistics import median
from typing import Any

from ..workers.schema import thresholds
from ..workers.schema.quantisations import FORWARD, IN_BF16, OPERANDS, QUANTISATIONS
from ..workers.schema.records import Fault, Measurements, ProductCheck
from ..workers.schema.vocabulary import Kind, Phase, Status

# What a fault calls each product, in the place of an op.
OPS = {product: f"{product.replace('_', '-')} product" for product in OPERANDS}
EVERY_PRODUCT = "every product"


def wrong(mode: str, measured: Measurements) -> list[ProductCheck]:
    """The products above the limit, in the order in which they went wrong."""
    checks = measured.quantised.checks if measured.quantised else []
    above = [check for check in checks if check.error > QUANTISATIONS[mode].limit]
    return sorted(above, key=lambda check: check.step)


def standing_out(measured: Measurements) -> list[ProductCheck]:
    """Those far above the noise that all layers share, the worst first."""
    checks = measured.quantised.checks if measured.quantised else []
    shared = median(check.error for check in checks) if checks else 0.0
    found = [check for check in checks if check.error > thresholds.STANDS_OUT * shared]
    return sorted(found, key=lambda check: -check.error)


def worst_by_layer(measured: Measurements) -> dict[str, ProductCheck]:
    found: dict[str, ProductCheck] = {}
    for check in measured.quantised.checks if measured.quantised else ():
        if check.error >= found.get(check.module, check).error:
            found[check.module] = check
    return found


def left_out(measured: Measurements) -> dict[str, str]:
    """The linear layers that were not quantised, each with the reason."""
    if measured.quantised is None:
        return {}
    ran = worst_by_layer(measured)
    idle = [
        name for name in measured.quantised.layers if name not in ran and measured.status == Status.FINISHED
    ]
    return measured.quantised.left_out | dict.fromkeys(idle, "not called in the steps measured")


def were_spared(measured: Measurements) -> bool:
    """Whether `bf16_modules` kept any layer from being quantised."""
    return IN_BF16 in left_out(measured).values()


def left_out_by_reason(measured: Measurements) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, reason in left_out(measured).items():
        names.setdefault(reason, []).append(name)
    return names


def in_words(check: ProductCheck) -> str:
    return OPS[check.product]


def fault_of(mode: str, check: ProductCheck) -> Fault:
    message = (
        f"The median row of its {in_words(check)} is off by {check.error:.0%}, where the limit is "
        f"{QUANTISATIONS[mode].limit:.0%}. {check.flushed:.0%} of an operand's values are flushed to zero, "
        f"and {check.saturated:.0%} saturate."
    )
    if check.outlier:
        message += f" The outlier is {check.outlier}."
    kind = Kind.UNDERFLOW if check.flushed > thresholds.FLUSHED_BY_AN_OP else Kind.DRIFT
    phase = Phase.FORWARD if check.product == FORWARD else Phase.BACKWARD
    return Fault(kind, check.module, in_words(check), phase, check.step, message=message)


def figures(measured: Measurements) -> dict[str, Any]:
    """A quantised trial's metrics. Others have none."""
    layers = worst_by_layer(measured)
    if measured.quantised is None or not layers:
        return {}
    worst, checks = max(layers.values(), key=lambda check: check.error), measured.quantised.checks
    return {
        "quantised_layers": len(layers),
        "product_error": worst.error,
        "product_error_module": worst.module,
        "flushed_share": max(check.flushed for check in checks),
        "saturated_share": max(check.saturated for check in checks),
    }
