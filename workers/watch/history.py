"""Keeps a run's steps. Those of a user's own run are thinned, so that any length takes a fixed size."""

import math

from ..schema.records import Measurements, Step
from .course import Course

_MOST_POINTS, _THINNED_EVERY = 128, 64  # of each probe's samples; steps


class History:
    def __init__(self, measured: Measurements, most_steps: int | None) -> None:
        self._measured, self._most_steps = measured, most_steps
        self.last: Step | None = None
        self.step = -1
        self.course = Course()

    def add(self, step: int, record: Step) -> None:
        """For the same step again, `record` is another optimizer's part of it."""
        measured, watched = self._measured, self._measured.watched
        if watched and step == self.step:
            record = self._with_the_earlier_part(record)
        else:
            self.course.add(step, record.loss, record.lr)
        self.last, self.step = record, step
        if watched is None or watched.steps % watched.stride == 0:
            measured.add(record)
        if watched is None:
            return
        watched.steps += 1
        watched.skipped += not record.applied
        watched.last_applied = step if record.applied else watched.last_applied
        if self._most_steps and len(measured.losses) > self._most_steps:
            watched.stride *= 2
            for values in measured.per_step():
                del values[1::2]
        if step % _THINNED_EVERY == 0:
            self._thin_samples()

    def _with_the_earlier_part(self, more: Step) -> Step:
        watched, last = self._measured.watched, self.last
        assert watched and last
        watched.steps -= 1
        watched.skipped -= not last.applied
        if watched.steps % watched.stride == 0:
            for values in self._measured.per_step():
                values.pop()
        norm, applied = math.hypot(last.grad_norm, more.grad_norm), last.applied and more.applied
        lr, seconds = max(last.lr, more.lr), last.seconds + more.seconds
        return Step(last.loss + more.loss, norm, more.loss_scale, lr, applied, seconds)

    def _thin_samples(self) -> None:
        """The older a sample of a probe is, the more often it has been thinned."""
        measured = self._measured
        series = [*measured.activation_peaks.values(), measured.attention_logits, measured.output_log_z]
        lists = [values for each in series for values in (each.steps, each.values)]
        for values in (*lists, measured.update_checks, measured.gradient_checks):
            if len(values) > _MOST_POINTS:
                del values[1:-3:2]  # the last few gradient checks are judged together
