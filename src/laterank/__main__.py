import sys

from laterank.cli import main

sys.exit(main())
