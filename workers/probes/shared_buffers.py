"""Whether ranks update a buffer differently, of which DDP keeps only rank 0's."""

from ..watch.probe import Found, Probe
from ..watch.schedules import Pace
from . import equivalence


class SharedBuffers(Probe):
    check, pace = "shared_buffers", Pace.REPLAYS

    def applies(self) -> bool:
        return self.subject.parallel.shares_buffers and self.subject.ranks.size > 1

    def look(self) -> Found:
        return filter(None, [equivalence.overwritten_buffer(self.subject)])
