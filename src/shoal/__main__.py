import sys

from shoal.ops.cli.main import main

sys.exit(main())
