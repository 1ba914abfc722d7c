"""Fills a stack's template. The result is a Python file, in which all of the user's text is a literal."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...judging.results import Result
from ...workers.schema.modes import MODES, twin_mode
from ...workers.schema.spec import FP32_KEYS, Spec
from .. import wording
from ..table import paragraph
from . import opening
from .filters import filter_for
from .limits import NAMES, nearest
from .standalone import standalone

_OPTIMIZERS = {"adamw-kahan": "orchestrator.AdamWKahan", "adamw-stochastic": "orchestrator.AdamWStochastic"}
_TORCH_SCALER = (65536.0, 2000)  # GradScaler's first scale and its interval of growth


def as_code(result: Result, spec: Spec, stack: str, remarks: list[str], gpus_per_node: int) -> str:
    """`spec` is the result's own, or that with its fix. `remarks` go into the opening comment."""
    spec, changes = nearest(spec, stack)
    quantised = filter_for(result, spec)
    comments = [f"{wording.title(result.trial)} (trial {result.trial.id}), for {NAMES[stack]}.", *remarks]
    if changes:
        comments.append(f"{NAMES[stack]} cannot express this set-up. Below is the nearest, which is untried:")
        comments += [f"- {change}" for change in changes]
    comments += [opening.to_define(spec, stack), *opening.caveats(result, spec, stack, quantised)]
    lines = [paragraph(comment, "# ", "#   ") for comment in comments]
    nodes = opening.node_count(spec.world_size, gpus_per_node)
    if launcher := opening.launcher(stack, spec.world_size, nodes):
        lines.append(f"# Start it{f' on each of {nodes} nodes' if nodes > 1 else ''} with: {launcher}")

    train = replace(spec.train, clip_norm=spec.train.clip_norm or result.measured.clip_norm)
    if quantised:  # torchao converts the layers, and the rest of the code is the twin's
        spec = replace(spec, precision=twin_mode(spec.precision))
    plan = {key: getattr(spec, key) for key in FP32_KEYS if getattr(spec, key)}
    # accelerate would convert a model that is sharded already, or go by the names that a wrapper gives.
    stack_converts = stack == "accelerate" and spec.wrap.shard == "none"
    template = _templates().get_template(f"{stack}.jinja")
    code = template.render(
        spec=spec,
        quantised=quantised,
        stack_converts=stack_converts and quantised and quantised.float8_recipe,
        wrap=spec.wrap,
        train=train,
        mode=MODES[spec.precision],
        half_weights=MODES[spec.precision].weights != "float32",
        plan={"precision": spec.precision} | plan if plan else None,
        fp32_globs=[*(f"{glob}.*" for glob in spec.fp32_modules), *spec.fp32_buffers],
        scheduled=train.warmup_steps or train.schedule != "constant",
        optimizer_class=_OPTIMIZERS.get(train.optimizer or "", "torch.optim.AdamW"),
        optimizer_options=_optimizer_options(result, spec),
        usual_scaler=(train.loss_scale, train.loss_scale_window) == _TORCH_SCALER,
        batch_size=result.measured.batch_size,
        total_steps=train.total_steps or train.step_limit or len(result.measured.losses),
        nodes=nodes,
    )
    return "\n".join([*lines, standalone(re.sub(r"\n{4,}", "\n\n\n", code))])


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["literal"] = repr
    return environment


def _optimizer_options(result: Result, spec: Spec) -> dict[str, Any]:
    """The rate and eps are those measured, as the recipe may have made its own optimizer."""
    train, rates = spec.train, result.measured.learning_rates
    peak_rate = max(rates[0] * train.warmup_steps, *rates) if rates else train.lr
    options = {
        "lr": float(f"{peak_rate:.12g}"),
        "eps": train.eps or result.measured.adam_eps or 1e-8,
        "weight_decay": 0.01 if train.weight_decay is None else train.weight_decay,
    }
    return options | {"fused": True} if train.optimizer == "adamw-fused" else options
