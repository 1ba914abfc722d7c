"""Trains up to a step that failed, and searches it for the modules that cure it."""

from dataclasses import replace

from ...errors import CannotRun
from ..diagnosis.search import modules_that_cure
from ..schema.messages import Job, Remedy, SearchRequest
from ..schema.records import Measurements
from ..schema.vocabulary import Status
from ..watch.probe import Unseen
from .train import Report, started


def search_modules(job: Job, request: SearchRequest, report: Report) -> Remedy:
    with started(job, Measurements(), None, report) as trial:
        trial.run(until=request.step)
        if trial.measured.status != Status.FINISHED:
            return Remedy()
        replays, batch = trial.watch.replays, next(trial.stream)
        replays.states.before_step(replayed=True)
        try:
            replays.hold(request.step, batch)
        except Unseen as reason:
            raise CannotRun(str(reason)) from None
        moment = replays.moment
        if moment is None:  # rank 0 searches alone
            return Remedy()
        if request.collapsed:
            moment = replace(moment, loss_scale=job.spec.train.loss_scale)
        return Remedy(modules_that_cure(replays.replayer, moment, trial.watch.floors, request.key))
