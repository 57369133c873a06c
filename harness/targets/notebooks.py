"""A notebook's code, cell by cell."""

import re

from ..reports.wording import cell_name

# These run their cell as Python, or save it to be imported. Any other cell magic holds another language.
PYTHON_MAGIC = re.compile(r"\A(\s*)%%(time|capture|prun|(?:write)?file +(?:-a +)?\S+\.py)\b.*")


def cells(file: str) -> dict[str, str]:
    """The source of each code cell, under the name that its errors and findings will bear."""
    import nbformat  # slow, and most targets are not notebooks

    with open(file, encoding="utf-8-sig") as opened:
        notebook = nbformat.convert(nbformat.reader.read(opened), 4)  # type: ignore[no-untyped-call]
    numbered = enumerate(notebook.cells, 1)
    return {cell_name(file, number): cell.source for number, cell in numbered if cell.cell_type == "code"}


def as_python(cell: str) -> str:
    """With `!pip` and `%magics` turned into calls. Lines keep their numbers."""
    from IPython.core.inputtransformer2 import TransformerManager

    cell = PYTHON_MAGIC.sub(r"\1", cell)
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")  # which IPython drops
    code: str = TransformerManager().transform_cell(cell)  # type: ignore[no-untyped-call]
    return "\n" * blank_lines + code
