"""`python -m divide_fast`, which is also how torchrun starts the command."""

import sys

from divide_fast.cli import main

if __name__ == "__main__":
    sys.exit(main())
