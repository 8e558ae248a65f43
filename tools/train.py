"""The same as `wigseg train`."""

import sys

from wigseg.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
