"""Aligns the columns of a command's table."""

from collections.abc import Sequence


def column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def aligned(row: Sequence[str], widths: Sequence[int]) -> str:
    return "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = column_widths(rows)
    return [aligned(row, widths) for row in rows]
