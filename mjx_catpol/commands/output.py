"""Formats Markdown tables one row at a time, aligned so that they are readable in a terminal."""

from collections.abc import Iterable, Sequence


def format_table_row(cells: Iterable[object], widths: Sequence[int]) -> str:
    """Returns a row, with the first cell aligned left and the others right, padded to `widths`."""
    texts = (str(cell).replace("|", "\\|") for cell in cells)
    padded_texts = (
        text.rjust(width) if index else text.ljust(width)
        for index, (text, width) in enumerate(zip(texts, widths, strict=True))
    )
    return f"| {' | '.join(padded_texts)} |"


def format_table_header(titles: Sequence[str], widths: Sequence[int]) -> str:
    """Returns the header row and the delimiter row."""
    delimiters = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return format_table_row(titles, widths) + "\n" + format_table_row(delimiters, widths)
