"""Runs one job in this process, and returns its reply. Never raises."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from ...errors import CannotRun, InputError
from ..diagnosis import exceptions
from ..schema.environment import LIBRARY_DEFAULTS
from ..schema.messages import Event, Failure, InspectRequest, Job, PlanRequest, Reply, SearchRequest
from ..schema.records import Fault, Measurements
from ..schema.vocabulary import Kind, Status
from .activity import reporting_activity
from .inspect import inspect_recipe
from .predict import plan
from .recipes import confine_a_scripts_job, record_scripts
from .search import search_modules
from .train import train


def run_as_this_process(job: Job, scratch: Path, report: Callable[[Event], None]) -> Reply:
    """For a new process, which does nothing else. `scratch` is removed after it."""
    try:
        confine_a_scripts_job(job, scratch)
    except Exception as error:
        return _failure(error)
    with reporting_activity(report):
        return run_job(job, report)


def run_job(job: Job, report: Callable[[Event], None] = lambda event: None) -> Reply:
    torch.set_num_threads(job.threads)
    for name, value in LIBRARY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    request = job.request
    try:
        record_scripts(job)
        if isinstance(request, InspectRequest):
            return inspect_recipe(job.spec, request, report)
        if isinstance(request, PlanRequest):
            return plan(request, report)
        if isinstance(request, SearchRequest):
            return search_modules(job, request, report)
    except (Exception, SystemExit) as error:
        return _failure(error)
    measured = Measurements()
    try:
        train(job, request, measured, report)
    except CannotRun as limit:
        measured.status, measured.reason = Status.SKIPPED, str(limit)
    except (Exception, SystemExit) as error:
        failure = _failure(error)
        measured.status, measured.reason = Status.ERROR, failure.reason
        measured.traceback, measured.bad_input = failure.traceback, failure.bad_input
        refuses = exceptions.kind_of(error) == Kind.UNSUPPORTED_OP and exceptions.names_16_bits(error)
        if refuses and job.spec.precision == "fp32":
            measured.reason += (
                ". With no fp32 twin, nothing is proved stable. Give the trials a kernel that takes fp32, "
                'as attn_implementation="sdpa" does, or use `orchestrate watch`, which needs no twin.'
            )
        if failure.out_of_memory:
            measured.status, measured.fault = Status.FAILED, Fault(Kind.OUT_OF_MEMORY, message=failure.reason)
    return measured


def _failure(error: BaseException) -> Failure:
    if isinstance(error, InputError | CannotRun):
        return Failure(str(error), bad_input=isinstance(error, InputError))
    reason, out_of_memory = exceptions.summary(error), exceptions.kind_of(error) == Kind.OUT_OF_MEMORY
    source = exceptions.raised_at(error).source
    if source and not out_of_memory:
        reason += f" ({source})"
    return Failure(reason, "".join(traceback.format_exception(error)), out_of_memory=out_of_memory)
