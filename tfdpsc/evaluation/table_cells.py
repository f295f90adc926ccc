"""How a value is written in a table's cell: on a page, in the terminal or in a CSV file."""


def cell_text(value: object) -> str:
    """Returns a value for people to read. None is a dash, and a float has four decimals."""
    if value is None:
        return "–"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def escape_formula(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula. Plain numbers stay as they are."""
    is_number = cell.lstrip("+-").replace(".", "", 1).isdecimal()
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number
    return f"'{cell}" if is_formula else cell
