"""Prompts with places for a record's columns."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from gptbert.data.io.records import Record, is_blank
from gptbert.errors import require

_PIECE = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]+\})")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def unescaped(text: str) -> str:
    r"""A shell makes a line break hard to type, so \n and \t stand for themselves."""
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], text)


@dataclasses.dataclass(frozen=True)
class Template:
    """`{name}` is a column, and `{{` a brace. A cell is put in as it is, and never read as a template."""

    text: str

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece[1:-1] for piece in _PIECE.findall(self.text) if piece not in _ESCAPES))

    def cells(self, record: Record) -> tuple[str, ...]:
        return tuple(_as_text(record, record.column(name)) for name in self.columns)

    def fill(self, cells: Sequence[str]) -> tuple[str, int]:
        """The text, and where its longest cell ends: the place to shorten it."""
        values, longest, text, cut = (
            dict(zip(self.columns, cells, strict=True)),
            max(cells, key=len, default=None),
            "",
            0,
        )
        for index, piece in enumerate(_PIECE.split(self.text)):
            value = piece if index % 2 == 0 else _ESCAPES.get(piece) or values[piece[1:-1]]
            text += value
            cut = len(text) if index % 2 and value == longest else cut
        return text, cut

    def each(self, record: Record) -> tuple[str, ...]:
        """A template that is one column alone stands for every text in that column's list."""
        if self.columns and self.text == f"{{{self.columns[0]}}}":
            column = record.column(self.columns[0])
            cell = record.get(column)
            cell = cell.get("text", [cell]) if isinstance(cell, dict) else cell  # as SQuAD's answers and ARC's choices
            if not isinstance(cell, str | bytes) and hasattr(cell, "__len__"):
                return tuple(_as_text(record._replace(fields={column: item}), column) for item in cell)
            record.refuse_written_list(column)
        return (self.fill(self.cells(record))[0],)


def _as_text(record: Record, column: str) -> str:
    cell = record.get(column)
    if isinstance(cell, str | bytes) or (is_blank(cell) and record.missing_text is not None):
        return record.text(column).strip()
    require(
        cell is not None and cell == cell and not hasattr(cell, "__len__"),
        f"{record.where} has {cell!r:.40} in {column!r}; give a text or a number.",
    )
    return str(cell)
