"""The `mjx-catpol` command: dispatches to a subcommand, and reports invalid input in one line."""

import importlib
import signal
import sys
from typing import NamedTuple

from mjx_catpol.errors import RunError, UserError

__all__ = ["main"]


class _Subcommand(NamedTuple):
    module_name: str
    summary: str


_SUBCOMMANDS = {
    "train": _Subcommand("train", "train an agent, or resume the run in --logdir"),
    "eval": _Subcommand("evaluate", "score a run, in MJX or in dm_control"),
    "parity": _Subcommand("parity", "compare the tasks with dm_control"),
    "plot": _Subcommand("plot", "print final scores and plot learning curves"),
    "envs": _Subcommand("envs", "list the tasks, or write a preview of one"),
    "benchmark": _Subcommand("benchmark", "measure throughput against the installed peers"),
    "count_kernels": _Subcommand(
        "count_kernels", "compile for a GPU, without one, and count kernels"
    ),
    "reproduce": _Subcommand("reproduce", "run the paper's two experiments"),
}
_USAGE = "usage: mjx-catpol COMMAND [--help]\n\n" + "\n".join(
    f"  {name:<15}{subcommand.summary}" for name, subcommand in _SUBCOMMANDS.items()
)


def main(argv: list[str] | None = None) -> int:
    """Runs one subcommand.

    Args:
      argv: The subcommand's name and its arguments. Defaults to `sys.argv[1:]`.

    Returns:
      The exit status: 0 on success, 1 on failure, 2 for invalid input and 130 after SIGINT.
    """
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(_USAGE)
        return 0
    try:
        if name not in _SUBCOMMANDS:
            raise UserError(f"unknown command {name!r}; choose from {', '.join(_SUBCOMMANDS)}")
        module = importlib.import_module(f"{__name__}.{_SUBCOMMANDS[name].module_name}")
        return module.main(arguments)
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
