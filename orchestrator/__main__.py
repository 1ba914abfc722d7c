"""`python -m orchestrator` is the `orchestrate` command."""

import sys

from .cli import main

sys.exit(main())
