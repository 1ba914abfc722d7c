"""Runs Ray's own worker script, which is its first argument, without serializers that we have no use for."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.argv[0]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(sys.argv[0]).parent)
    from ray.util import serialization_addons

    serialization_addons.apply = lambda context: None
    runpy.run_path(sys.argv[0], run_name="__main__")
