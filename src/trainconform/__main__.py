"""Runs the command line as `python -m trainconform`, which is also how torchrun can start it."""

import sys

from trainconform.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
