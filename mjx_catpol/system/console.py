"""Messages on standard error."""

import sys


def print_warning(message: str) -> None:
    """Prints `message` as one warning line on standard error."""
    print(f"warning: {message}", file=sys.stderr, flush=True)
