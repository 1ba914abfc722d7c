from ..watch.probe import Probe


class Spikes(Probe):
    pass
