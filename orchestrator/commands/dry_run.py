"""`--dry-run`: lists the trials and draws their wrap trees. Starts no Ray, and writes nothing."""

from dataclasses import replace

from ..config.identity import identified, installed_version, with_digests
from ..definitions import Machine, Sweep
from ..errors import InputError
from ..redaction import hidden
from ..reports import wording
from ..reports.table import paragraph
from ..running import inspection
from ..running.sweeping import is_all_here
from ..scheduling.hardware import this_machine
from ..scheduling.here import Here
from ..workers.schema import serial
from ..workers.schema.spec import Wrap


def named_without_hardware(sweep: Sweep) -> Sweep:
    """The ids that the trials would get here. A GPU that is asked for need not be here."""
    wanted = sweep.trials[0].spec.device
    try:
        machine = this_machine(wanted, sweep.resources).capacity.machine
    except InputError:  # there is no GPU, or torch cannot use it
        machine = Machine("cuda", "", installed_version("torch"))
    return identified(with_digests(sweep), machine)


def dry_run(sweep: Sweep) -> int:
    sweep = named_without_hardware(sweep)
    wrapped = any(trial.spec.wrap != Wrap() for trial in sweep.trials)
    looks: inspection.Found = []
    if is_all_here(sweep) and (wrapped or not inspection.nothing_to_doubt(sweep.trials)):
        with Here(sweep, device="cpu") as here:
            looks = inspection.look(sweep.trials, here, trees=wrapped)
    inspection.say_notes(looks)
    for trial in sweep.trials:
        aside = " (added as a twin)" if trial.added else ""
        print(paragraph(f"{trial.id} {wording.title(hidden(trial))}{aside}", rest="    "))
    print(wording.counted(len(sweep.trials), "trial"))
    by_spec = {serial.dumps(replace(trial.spec, device="cpu")): trial for trial in sweep.trials}
    for request, found in looks:
        for spec, tree in zip(request.specs, found.wrap_trees, strict=False):
            trial = by_spec[serial.dumps(spec)]
            if trial.spec.wrap != Wrap():
                print(
                    f"\n{trial.recipe} {wording.variant(hidden(trial))}",
                    *(f"  {line}" for line in tree),
                    sep="\n",
                )
    return 0
