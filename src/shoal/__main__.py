import sys

from shoal.ops.cli import main

sys.exit(main())
