from ..watch.probe import Probe


class Fingerprints(Probe):
    pass
