"""Runs the command line, as `python -m shoal`."""

import sys

from shoal.ops.cli.main import main

sys.exit(main())
