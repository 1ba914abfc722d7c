"""Fills a stack's template. The result is a Python file, in which all of the user's text is a literal."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...judging.results import Result
from ...workers.schema.modes import MODES, twin_mode
from ...workers.schema.spec import FP32_KEYS, Spec
from .. import wording
from ..table import paragraph
from .filters import filter_for
from .limits import NAMES, nearest

_OPTIMIZERS = {"adamw-kahan": "orchestrator.AdamWKahan", "adamw-stochastic": "orchestrator.AdamWStochastic"}
_TORCH_SCALER = (65536.0, 2000)  # GradScaler's first scale and its interval of growth


def as_code(result: Result, spec: Spec, stack: str, remarks: list[str]) -> str:
    """`spec` is the result's own, or that with its fix. `remarks` go into the opening comment."""
    spec, changes = nearest(spec, stack)
    comments = [f"{wording.title(result.trial)} (trial {result.trial.id}), for {NAMES[stack]}.", *remarks]
    if changes:
        comments.append(f"{NAMES[stack]} cannot express this set-up. Below is the nearest, which is untried:")
        comments += [f"- {change}" for change in changes]
    if len(set(result.measured.learning_rates)) > 1 and not (
        spec.train.warmup_steps or spec.train.schedule != "constant"
    ):
        comments.append("The rate followed a schedule of your own. Keep that: below is only its peak.")
    spec = replace(
        spec, train=replace(spec.train, clip_norm=spec.train.clip_norm or result.measured.clip_norm)
    )
    quantised = filter_for(result, spec)
    if quantised:  # torchao converts the layers, and the rest of the code is the twin's
        spec = replace(spec, precision=twin_mode(spec.precision))
    plan = {key: getattr(spec, key) for key in FP32_KEYS if getattr(spec, key)}
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["literal"] = repr
    code = environment.get_template(f"{stack}.jinja").render(
        spec=spec,
        quantised=quantised,
        stack_converts=stack == "accelerate" and quantised and quantised.float8_recipe,
        wrap=spec.wrap,
        train=spec.train,
        mode=MODES[spec.precision],
        half_weights=MODES[spec.precision].weights != "float32",
        plan={"precision": spec.precision} | plan if plan else None,
        uses_blocks=spec.wrap.checkpoint or spec.train.compile or spec.wrap.shard == "fsdp",
        optimizer_class=_OPTIMIZERS.get(spec.train.optimizer or "", "torch.optim.AdamW"),
        optimizer_options=_optimizer_options(result, spec),
        usual_scaler=(spec.train.loss_scale, spec.train.loss_scale_window) == _TORCH_SCALER,
        batch_size=result.measured.batch_size,
        total_steps=spec.train.total_steps or spec.train.step_limit or len(result.measured.losses),
    )
    return "\n".join([*(paragraph(comment, "# ", "#   ") for comment in comments), code])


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
