"""Parses a row of any schema into an `Example`."""

from pixelvl.data.parsing.parser import RowParser

__all__ = ["RowParser"]
