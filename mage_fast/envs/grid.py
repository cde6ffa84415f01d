"""A board with its rows and columns numbered, so that a model can name a cell as it reasons."""


def numbered(board: str) -> str:
    """`board` has a line for each row, with spaces between its cells. Both count from 1."""
    rows = board.split("\n")
    columns = " ".join(map(str, range(1, len(rows[0].split()) + 1)))
    return "\n".join([f"column {columns}", *(f"row {number}: {row}" for number, row in enumerate(rows, 1))])
