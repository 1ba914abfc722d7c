"""How the forward and backward passes of two steps differ, where they start from the same weights."""

import math
from dataclasses import dataclass

from ...workers.schema import fingerprints as limits
from ...workers.schema.fingerprints import INPUT, OUTPUT, Mark
from .differences import Aspect, Difference, by, module_of
from .runs import Run, apart, errors

_NO_EFFECT = 1e-3  # of a difference in an activation, in the loss and in every gradient
_NORM_ROUNDING = 1e-3  # of a gradient's norm, which is one long sum in fp32
_LEAST_LOSS = 0.01  # of the gradient's norm, for a loss that is a difference of larger terms


@dataclass
class Passes:
    old: Run
    new: Run
    one: Mark
    other: Mark

    def __post_init__(self) -> None:
        old, new, one, other = self.old, self.new, self.one, self.other
        self._gradients = old.sizes(one.step, "backward"), new.sizes(other.step, "backward")
        self.forward = errors(old.sizes(one.step, "forward"), new.sizes(other.step, "forward"))
        self.backward = errors(*self._gradients, against_the_typical=True)
        sizes = one.loss, other.loss, next(iter(old.steps.values())).loss, _LEAST_LOSS * one.grad_norm
        self.loss = apart(one.loss, other.loss, max(map(abs, filter(math.isfinite, sizes)), default=0.0))
        self.norm = apart(one.grad_norm, other.grad_norm)

    @property
    def largest_error(self) -> float:
        # A watched run's first norm may be summed in another way than its later ones.
        norm = self.norm if (self.one.step == 0) == (self.other.step == 0) else 0.0
        return max(self.loss, norm, *self.forward.values(), *self.backward.values())

    def difference(self, tolerance: float) -> Difference | None:
        loss_differs = self.loss > tolerance * limits.IN_GRADIENTS
        tolerance_behind = tolerance * limits.IN_GRADIENTS
        if self.loss or any(self.forward.values()):
            tolerance_behind = max(tolerance_behind, limits.AFTER_A_NEAR_TIE)
        behind = self._in_backward(tolerance_behind)
        if found := self.in_a_module(tolerance, loss_differs):
            return found
        # Where every gradient agrees, the loops only count their loss differently.
        if loss_differs and max(self.backward.values(), default=1.0) > tolerance * limits.IN_GRADIENTS:
            return self.in_the_loss()
        return behind

    def in_a_module(self, tolerance: float, loss_differs: bool) -> Difference | None:
        steps = int(self.one.step), int(self.other.step)
        if not self.forward or not (
            loss_differs or self.old.sketches[steps[0]].replayed == self.new.sketches[steps[1]].replayed
        ):
            return None
        rounding, effect = 0.0, max(self.loss, self.norm, *self.backward.values())
        for place, error in self.forward.items():
            is_input = place.rstrip("0123456789").endswith(INPUT)
            module = place.rpartition(INPUT if is_input else OUTPUT)[0]
            is_set_otherwise = error > 0 and not is_input and module in self._set_otherwise()
            if error <= max(tolerance, limits.GROWTH * rounding) and not is_set_otherwise:
                rounding = max(rounding, error)
            elif effect >= _NO_EFFECT * error or not self.backward:
                return self._at(module, is_input, error)
        return None

    def _at(self, module: str, is_input: bool, error: float) -> Difference:
        name = module or "the model"
        if is_input:
            called = {place.rpartition(OUTPUT)[0] for place in self.forward}
            caller = module_of(module)
            while caller and caller not in called:  # such as a ModuleList
                caller = module_of(caller)
            code = f"the code of {caller or 'the model'}" if module else "the loop's code"
            message = f"The input of {name} differs {by(error)}, and nothing before it: look at {code}."
            return Difference(Aspect.FORWARD, message, caller)
        cause = " A number among its settings differs too." if module in self._set_otherwise() else ""
        message = f"The output of {name} differs {by(error)}, and nothing before it.{cause}"
        return Difference(Aspect.FORWARD, message, module)

    def in_the_loss(self) -> Difference:
        message = f"The loss is {self.one.loss:.7g} against {self.other.loss:.7g}"
        if self.forward:
            return Difference(Aspect.FORWARD, f"{message}, though no module's output differs.")
        if modules := self._set_otherwise():
            return Difference(Aspect.FORWARD, f"{message}, and {modules[0]} has other settings.", modules[0])
        return Difference(Aspect.FORWARD, f"{message}. No module's output was kept for this step.")

    def _set_otherwise(self) -> list[str]:
        """Modules of one class in both runs, with another eps or the like."""
        was, now = self.old.marks.modules, self.new.marks.modules
        return [
            name for name in now if name in was and was[name][0] == now[name][0] and was[name] != now[name]
        ]

    def _in_backward(self, tolerance: float) -> Difference | None:
        was, now = self._gradients
        norm_differs = self.norm > max(tolerance, _NORM_ROUNDING)
        norms = f"The gradient's norm is {self.one.grad_norm:.6g} against {self.other.grad_norm:.6g}"
        found = dict(self.backward)
        if found:
            weights = self.old.sizes(self.one.step, "weights").keys() & self.new.sizes(
                self.other.step, "weights"
            )
            found |= dict.fromkeys(sorted((was.keys() ^ now.keys()) & weights), math.inf)
        beyond = [name for name, error in found.items() if error > tolerance]
        if not beyond:
            return Difference(Aspect.BACKWARD, f"{norms}.") if norm_differs and not found else None
        ratios = [now[name][0] / was[name][0] for name in beyond if name in self.backward and was[name][0]]
        is_one_factor = len(ratios) == len(beyond) and apart(min(ratios), max(ratios)) < _NORM_ROUNDING
        if is_one_factor and len(beyond) > len(found) / 2:
            message = f"Every gradient is {ratios[0]:.4g} times as large"
            if norm_differs:
                return Difference(Aspect.BACKWARD, f"{message}.")
            return Difference(Aspect.SETTINGS, f"{message} at the update, as after other clipping.")
        ran = {place.rpartition(OUTPUT)[0]: index for index, place in enumerate(self.forward)}
        beyond = sorted(beyond, key=lambda name: ran.get(module_of(name), -1))
        clipped = self._only_clipped_otherwise(beyond) if norm_differs else set()
        last = ([name for name in beyond if name not in clipped] or beyond)[-1]
        how = "is there in only one run" if math.isinf(found[last]) else f"differs {by(found[last])}"
        message = f"The gradient of {last} {how}, and none that is nearer to the loss."
        return Difference(Aspect.BACKWARD, message, module_of(last))

    def _only_clipped_otherwise(self, names: list[str]) -> set[str]:
        """A change in some gradients changes the norm, and by that, clipping scales all the others."""
        was, now = self._gradients
        ratios = {
            name: now[name][0] / was[name][0] for name in names if name in self.backward and was[name][0]
        }
        if (factor := ratios.get(names[-1])) is None or not self.other.grad_norm:
            return set()
        alike = {name for name, ratio in ratios.items() if apart(ratio, factor) < _NORM_ROUNDING / 10}
        by_norms = self.one.grad_norm / self.other.grad_norm
        if_one_is_clipped = len(alike) > 1 and min(1, by_norms) < factor < max(1, by_norms)
        return alike if if_one_is_clipped or apart(factor, by_norms) < _NORM_ROUNDING else set()
