"""The probes, one in each file. They measure and decide nothing of the verdict."""

from ..watch.probe import Probe
from .audit.accumulation import Accumulation
from .audit.eval_mode import EvalMode
from .audit.recompute import Recompute
from .audit.same_data import SameData
from .audit.scaled_clip import ScaledClip
from .audit.schedule import RateSchedule
from .audit.stale_gradient import StaleGradient
from .audit.unsynced import Unsynced
from .buffers import Movements, StuckBuffers
from .fingerprints import Fingerprints
from .gradients import Gradients
from .lag import Lag
from .leaks.future import Future
from .leaks.objective import Objective
from .leaks.packing import Packing
from .leaks.padding import Paddings
from .leaks.rows import Rows
from .peak import Meter
from .quantised import Products
from .ranges import Ranges
from .rehearsal import LongRun
from .script_losses import ScriptLosses
from .shared_buffers import SharedBuffers
from .spikes import Spikes
from .untrained import Untrained
from .updates import Updates
from .weights import Weights
from .wrap import Wrap

# Of what a loop does, whatever its precision. A script's are made as it is recorded.
AUDITS: list[type[Probe]] = [
    Accumulation,
    StaleGradient,
    ScaledClip,
    RateSchedule,
    EvalMode,
    Unsynced,
    SameData,
    Recompute,
    Untrained,
]
# In the order in which they look. The meter is last, so that it measures none of the others.
PROBES: list[type[Probe]] = [
    Weights,
    Ranges,
    Products,
    Lag,
    Gradients,
    Wrap,
    SharedBuffers,
    *AUDITS,
    ScriptLosses,
    Future,
    Paddings,
    Packing,
    Rows,
    Objective,
    Updates,
    LongRun,
    Movements,
    StuckBuffers,
    Fingerprints,
    Spikes,
    Meter,
]
