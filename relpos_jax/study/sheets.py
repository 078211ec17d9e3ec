"""Tables of text as plain text, Markdown and LaTeX."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"}


class Sheet(NamedTuple):
    """`cells` are the header and then the rows. `method` is for a table that is copied out of the report."""

    title: str
    cells: list[list[str]]
    method: str = ""
    notes: Sequence[str] = ()


def as_text(sheets: Sequence[Sheet]) -> str:
    def lines(sheet: Sheet) -> Iterator[str]:
        cells = [[_one_line(cell).replace("±", "+-") for cell in row] for row in sheet.cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield sheet.title
        for name, *values in cells:
            yield "  ".join([name.ljust(widths[0]), *(v.rjust(w) for v, w in zip(values, widths[1:], strict=True))])
        yield from map(_one_line, sheet.notes)

    return "\n\n".join("\n".join(lines(sheet)) for sheet in sheets)


def as_markdown(sheets: Sequence[Sheet]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&#~$!@:])", r"\\\1", _one_line(text))

    def lines(sheet: Sheet) -> Iterator[str]:
        header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in sheet.cells)
        rule = "|---" + "|--:" * (len(sheet.cells[0]) - 1) + "|"
        yield from (f"**{escape(sheet.title)}**", "", header, rule, *rows, "", escape(sheet.method), "")
        yield from (f"- {escape(note)}" for note in sheet.notes)

    return "\n".join("\n".join(lines(sheet)) + "\n" for sheet in sheets)


def as_latex(sheets: Sequence[Sheet]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in _one_line(text))

    def lines(sheet: Sheet) -> Iterator[str]:
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in sheet.cells)
        caption = escape(" ".join([f"{sheet.title}.", sheet.method, *sheet.notes]))
        yield from (r"\begin{table}", r"\centering", rf"\caption{{{caption}}}")
        yield rf"\begin{{tabular}}{{l{'r' * (len(sheet.cells[0]) - 1)}}}"
        yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}")

    return "% Needs \\usepackage{booktabs}.\n" + "\n\n".join("\n".join(lines(sheet)) for sheet in sheets) + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.split())
