"""The exceptions that commands report as one line instead of a traceback."""


class UserError(ValueError):
    """Invalid input, or a limit of the product. The message names the cause. Exit status 2."""


class RunError(RuntimeError):
    """A run, an evaluation or a write failed. The message names the cause. Exit status 1."""
