"""Tables that read well in a terminal and can be pasted into the docs."""


def table(header, rows, *, text_columns=1):
    """The first columns are aligned left, and the rest, which hold figures, right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * width if i < text_columns else "-" * (width - 1) + ":" for i, width in enumerate(widths)]

    def line(row):
        padded = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, (cells[0], rule, *cells[1:]))) + "\n"


def duration(seconds):
    scale, unit = (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs") if seconds >= 1e-6 else (1e9, "ns")
    return f"{seconds * scale:.3g} {unit}"


def ratio(value):
    return f"{value:.2f}×" if value < 10 else f"{value:.0f}×"  # noqa: RUF001
