"""The probes, one in each file. They measure and decide nothing of the verdict."""

from ..watch.probe import Probe
from .buffers import Movements, StuckBuffers
from .fingerprints import Fingerprints
from .gradients import Gradients
from .lag import Lag
from .peak import Meter
from .quantised import Products
from .ranges import Ranges
from .rehearsal import LongRun
from .shared_buffers import SharedBuffers
from .spikes import Spikes
from .untrained import Untrained
from .updates import Updates
from .weights import Weights
from .wrap import Wrap

# In the order in which they look. The meter is last, so that it measures none of the others.
PROBES: list[type[Probe]] = [
    Weights,
    Ranges,
    Products,
    Lag,
    Gradients,
    Wrap,
    SharedBuffers,
    Untrained,
    Updates,
    LongRun,
    Movements,
    StuckBuffers,
    Fingerprints,
    Spikes,
    Meter,
]
