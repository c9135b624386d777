"""`mjx-catpol count_kernels`, from a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from mjx_catpol.commands import main

    sys.exit(main(["count_kernels", *sys.argv[1:]]))
