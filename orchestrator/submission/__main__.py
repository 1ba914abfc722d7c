"""A submitted job's entry point."""

import sys

from .job import main

sys.exit(main(sys.argv[1]))
