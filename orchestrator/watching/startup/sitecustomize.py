"""Python runs this as it starts. It may be any version of Python, so nothing here may need a new one."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
sys.path[:] = [entry for entry in sys.path if entry != _HERE]

if os.environ.get("ORCHESTRATE_WATCHED_PREFIX") == sys.prefix:
    sys.path.append(os.path.normpath(os.path.join(_HERE, "../../..")))  # noqa: PTH118
    try:
        from orchestrator.watching.children import watch_this_child

        watch_this_child()
    except Exception as error:
        sys.stderr.write("orchestrate: A process of the script runs unwatched. " + repr(error) + "\n")
    sys.path.pop()

# The one that this has taken the place of.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _ours
