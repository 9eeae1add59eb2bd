"""Lays runs out as columns of plain text, in as many blocks as the width needs."""

from collections.abc import Iterator
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

from ...parallel_state.escapes import escaped

Rows = dict[str, list[str]]  # A row has a label, and a cell for each run.
ABSENT = "-"
GAP = "  "
NARROWEST = 16  # A long cell is folded to let more runs stand together, but not below this width.


def side_by_side(names: list[str], sections: list[Rows], width: int) -> str:
    lines = [["", *names]]
    for number, rows in enumerate(filter(None, sections)):
        lines += [[""] * len(lines[0])] * (number > 0) + [[label, *cells] for label, cells in rows.items()]
    lines = [[escaped(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in line] for line in lines]
    labels, *widths = (max(map(cell_len, column)) for column in zip(*lines, strict=True))
    labels = min(labels, max(NARROWEST, width // 2))
    room = width - labels
    widest = max(NARROWEST, room // len(names) - len(GAP))
    widths = [labels, *(min(each, widest) for each in widths)]
    blocks = (
        "\n".join(text for line in lines for text in _folded([(line[i], widths[i]) for i in (0, *columns)]))
        for columns in _blocks(widths, room)
    )
    return "\n\n".join(blocks)


def _blocks(widths: list[int], room: int) -> Iterator[list[int]]:
    """Yields the columns that fit beside the labels, which are column 0."""
    block: list[int] = []
    for column in range(1, len(widths)):
        if block and sum(widths[each] + len(GAP) for each in (*block, column)) > room:
            yield block
            block = []
        block.append(column)
    yield block


def _folded(cells: list[tuple[str, int]]) -> Iterator[str]:
    for label, *parts in zip_longest(*(chop_cells(text, width) or [""] for text, width in cells), fillvalue=""):
        padded = [" " * (width - cell_len(part)) + part for part, (_, width) in zip(parts, cells[1:], strict=True)]
        yield GAP.join([label + " " * (cells[0][1] - cell_len(label)), *padded]).rstrip()
