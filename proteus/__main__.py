import sys

from proteus.cli import main

sys.exit(main())
