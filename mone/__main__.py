import sys

from mone.cli import main

sys.exit(main())
