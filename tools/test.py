"""The same as `wigseg test`."""

import sys

from wigseg.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
