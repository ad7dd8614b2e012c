import sys

from slidemaps.cli import main

sys.exit(main())
