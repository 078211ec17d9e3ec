"""Writes tables as plain text, Markdown and LaTeX."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


class TextTable(NamedTuple):
    """Holds a header and then rows in `cells`. `method` is for a table that is copied out of the report."""

    title: str
    cells: list[list[str]]
    method: str = ""
    notes: Sequence[str] = ()


def as_text(text_tables: Sequence[TextTable]) -> str:
    def lines(table: TextTable) -> Iterator[str]:
        cells = [[_one_line(cell).replace("±", "+-") for cell in row] for row in table.cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield table.title
        for name, *values in cells:
            yield "  ".join([name.ljust(widths[0]), *(v.rjust(w) for v, w in zip(values, widths[1:], strict=True))])
        yield from map(_one_line, table.notes)

    return "\n\n".join("\n".join(lines(table)) for table in text_tables)


def as_markdown(text_tables: Sequence[TextTable]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$!@:])", r"\\\1", _one_line(text))

    def lines(table: TextTable) -> Iterator[str]:
        header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in table.cells)
        rule = "|---" + "|--:" * (len(table.cells[0]) - 1) + "|"
        yield from (f"**{escape(table.title)}**", "", header, rule, *rows, "", escape(table.method), "")
        yield from (f"- {escape(note)}" for note in table.notes)

    return "\n".join("\n".join(lines(table)) + "\n" for table in text_tables)


def as_latex(text_tables: Sequence[TextTable]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in _one_line(text))

    def lines(table: TextTable) -> Iterator[str]:
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in table.cells)
        caption = escape(" ".join([f"{table.title}.", table.method, *table.notes]))
        yield from (r"\begin{table}", r"\centering", rf"\caption{{{caption}}}")
        yield rf"\begin{{tabular}}{{l{'r' * (len(table.cells[0]) - 1)}}}"
        yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}")

    return "% Needs \\usepackage{booktabs}.\n" + "\n\n".join("\n".join(lines(table)) for table in text_tables) + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())
