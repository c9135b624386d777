"""Parses command lines into dataclasses, with flat underscore names and one-line errors."""

import contextlib
import dataclasses
import decimal
import difflib
import io
import re
import typing
import warnings
from collections.abc import Collection

import tyro

from mjx_catpol.errors import UserError

_CONSTRUCTORS = tyro.constructors.ConstructorRegistry()
_EXPONENT_BY_SUFFIX = {"k": "e3", "K": "e3", "M": "e6"}


def parse_flags[T](flags_type: type[T], argv: list[str], program_name: str) -> T:
    """Returns the instance of `flags_type` that `argv` describes.

    Args:
      flags_type: A dataclass. Its nested dataclasses become groups in the help.
      argv: The arguments after the subcommand's name.
      program_name: The command's name in the help and in errors.

    Raises:
      UserError: An argument is unknown, missing or malformed.
      SystemExit: `argv` contains `--help`, and the help has been printed.
    """
    stderr = io.StringIO()
    try:
        with contextlib.redirect_stderr(stderr), warnings.catch_warnings(action="ignore"):
            args, unknown_args = tyro.cli(
                flags_type,
                args=argv,
                prog=program_name,
                use_underscores=True,
                return_unknown_args=True,
                config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
                registry=_CONSTRUCTORS,
            )
    except SystemExit as system_exit:
        if not system_exit.code:
            raise
        message = _extract_error_message(stderr.getvalue())
        raise UserError(f"{message} (see {program_name} --help)") from None
    if unknown_args:
        name = unknown_args[0].partition("=")[0]
        matches = difflib.get_close_matches(name.lstrip("-"), _list_flag_names(flags_type), 1)
        hint = f"did you mean --{matches[0]}?" if matches else f"see {program_name} --help"
        raise UserError(f"unknown {'flag' if name.startswith('-') else 'argument'} {name}; {hint}")
    return args


def parse_count(text: str) -> int:
    """Parses an integer written as 1000000, 1_000_000, 1,000,000, 1e6, 1000k or 1M.

    Raises:
      ValueError: `text` is not an integer in any of these notations.
    """
    digits = text.strip()
    if re.fullmatch(r"\d{1,3}(,\d{3})+", digits):
        digits = digits.replace(",", "")
    if digits[-1:] in _EXPONENT_BY_SUFFIX:
        digits = digits[:-1] + _EXPONENT_BY_SUFFIX[digits[-1]]
    with contextlib.suppress(decimal.DecimalException):
        number = decimal.Decimal(digits)  # A float would round a large count.
        if number.is_finite() and abs(number) < 10**30 and number == int(number):
            return int(number)
    raise ValueError(f"{text!r} is not a whole number")


def parse_choices(flag: str, text: str, choices: Collection[str]) -> list[str]:
    """Returns the distinct comma-separated values in `text`, each of which is in `choices`.

    Raises:
      UserError: One is not.
    """
    values = list(dict.fromkeys(value.strip().lower() for value in text.split(",")))
    for value in values:
        if value not in choices:
            raise UserError(f"{flag} takes {', '.join(sorted(choices))}; not {value!r}")
    return values


@_CONSTRUCTORS.primitive_rule
def _make_integer_spec(
    type_info: tyro.constructors.PrimitiveTypeInfo,
) -> tyro.constructors.PrimitiveConstructorSpec[int] | None:
    """Makes every `int` flag accept the notations of `parse_count`."""
    if type_info.type is not int:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda tokens: parse_count(tokens[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def _list_flag_names(flags_type: object) -> list[str]:
    names = []
    for name, field_type in typing.get_type_hints(flags_type).items():
        names += _list_flag_names(field_type) if dataclasses.is_dataclass(field_type) else [name]
    return names


def _extract_error_message(tyro_output: str) -> str:
    """Returns tyro's first error panel as one line, without its border, title and ANSI codes."""
    body = re.sub(r"\x1b\[[\d;]*m|│", "", tyro_output).strip().partition("\n")[2]
    panels = (" ".join(panel.split()) for panel in re.split(r"╰?[─-]{8,}", body))
    message = next(filter(None, panels), "invalid arguments")
    return re.sub(r"no type matching.*<class '\w+'>: |'None', |, 'None'", "", message)
