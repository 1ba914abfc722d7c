"""At which steps the probes look. A trial is there to be measured, and a user's own run is not."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

UPDATES_EVERY = 16


class Pace(Enum):
    """A row of a schedule. Each probe follows one."""

    EVERY_STEP = auto()
    MARKS = auto()
    RANGES = auto()
    RANGES_BY_REPLAY = auto()  # of a compiled model, into which hooks would be compiled
    UPDATES = auto()  # counts applied updates, and not steps
    REPLAYS = auto()  # one that falls on a skipped step is made up for
    LONG_RUN = auto()
    REHEARSALS = auto()
    CONDUCT = auto()  # of a user's loop


@dataclass(frozen=True)
class Rhythm:
    every: int = 0
    offset: int = 0
    slows_from: int = 0  # `every` doubles at this step, and again at twice, four and eight times it
    in_a_row: int = 1  # steps, each time that `every` comes round
    at: Collection[int] = ()
    doubling_from: int | None = None  # after 1, 2, 4, 8, ... steps, from this one on
    last: bool = True

    def holds(self, step: int, last: bool) -> bool:
        every = (
            self.every << min(4, (step // self.slows_from).bit_length()) if self.slows_from else self.every
        )
        doubles = (
            self.doubling_from is not None and step >= self.doubling_from and (step + 1).bit_count() == 1
        )
        return (
            (last and self.last)
            or doubles
            or step in self.at
            or (every > 0 and 0 <= step % every - self.offset < self.in_a_row)
        )


@dataclass(frozen=True)
class Schedule:
    rhythms: Mapping[Pace, Rhythm]
    meters: bool = True  # takes time and memory, which waits for a GPU and resets its statistics
    waits_for_warm_up: bool = False  # in which updates are tiny on purpose
    looks_at_first_skips: bool = False  # those while the loss scale comes down from its start
    steps_for_another_triage: int = 0  # 0 for a run that ends at its first fault
    most_steps_kept: int | None = None

    def holds(self, pace: Pace, step: int, last: bool) -> bool:
        return pace in self.rhythms and self.rhythms[pace].holds(step, last)


TRIAL = Schedule(
    {
        Pace.EVERY_STEP: Rhythm(every=1),
        Pace.MARKS: Rhythm(every=10, at=range(256)),
        Pace.RANGES: Rhythm(every=4, slows_from=256),
        Pace.RANGES_BY_REPLAY: Rhythm(every=16, last=False),
        Pace.UPDATES: Rhythm(every=UPDATES_EVERY),
        Pace.REPLAYS: Rhythm(every=50, slows_from=400, last=False),
        Pace.LONG_RUN: Rhythm(doubling_from=0),
        Pace.REHEARSALS: Rhythm(doubling_from=100),
    }
)
# A noise run is wanted only for its losses. A failure is still looked into.
NOISE_RUN = Schedule({})
# Together, these take a few hundredths of the run's time.
WATCHED = Schedule(
    {
        **TRIAL.rhythms,
        Pace.MARKS: Rhythm(every=1),  # a checkpoint may come at any step
        Pace.RANGES: Rhythm(every=32, offset=1),
        Pace.RANGES_BY_REPLAY: Rhythm(every=256, offset=1, last=False),
        Pace.UPDATES: Rhythm(every=128, offset=2),
        Pace.REPLAYS: Rhythm(every=2048, at=(256,), last=False),
        Pace.CONDUCT: Rhythm(every=64, in_a_row=4, at=range(128)),
    },
    meters=False,
    waits_for_warm_up=True,
    looks_at_first_skips=True,
    steps_for_another_triage=100,
    most_steps_kept=2048,
)
# A script that is being recorded. Its precision is left to the trials.
AUDITED = Schedule(dict.fromkeys((Pace.EVERY_STEP, Pace.MARKS, Pace.CONDUCT), Rhythm(every=1)), meters=False)
# A tiny model's run may be over in seconds, so its first steps get a closer look.
TINY_MODEL = 1_000_000  # weights
WATCHED_TINY = replace(
    WATCHED, rhythms={**WATCHED.rhythms, Pace.RANGES: Rhythm(every=32, offset=1, at=tuple(range(1, 64, 8)))}
)
