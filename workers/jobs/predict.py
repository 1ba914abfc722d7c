"""Predicts the memory and work of each set-up that a request names."""

from collections.abc import Callable

from ..cost.planner import Planner
from ..schema.messages import Event, Planned, PlanRequest, Predicted
from .recipes import load_recipe


def plan(request: PlanRequest, report: Callable[[Event], None]) -> Planned:
    planner = Planner(request, load_recipe)
    for index, spec in enumerate(request.specs):
        for found in planner.with_checkpointing(spec):
            report(Predicted(index, found.spec, found.prediction))
    return Planned()
