"""The largest data that is taken. Readers check it as early as the format allows."""

import math

from tfdpsc.errors import InputError

MOST_RECORDS = 10_000_000
LARGEST_IMAGE_SIDE = 1024
MOST_VALUES_PER_RECORD = 3 * LARGEST_IMAGE_SIDE**2
MOST_PIXELS = 120_000_000
MOST_CLASSES = 10_000
MOST_COLUMNS = 2_000
# A large table is kept on disk, where this many cells take about 10 to 40 GB.
MOST_CELLS = 1_000_000_000
LONGEST_ROW = 1_000_000  # In characters. Models read a hundredth of that.
LARGEST_WORKBOOK = 300_000_000  # In bytes, unpacked: about 7,000,000 cells.


def check_array_size(shape: tuple[int, ...], where: str) -> None:
    """Refuses an array of records that is empty or too large."""
    if not shape or math.prod(shape) == 0:
        raise InputError(f"{where} holds no records: its shape is {shape}. Check the data.")
    if shape[0] > MOST_RECORDS:
        raise InputError(
            f"{where} holds too many records: the limit is {MOST_RECORDS:,}. Use a sample."
        )
    if math.prod(shape[1:]) > MOST_VALUES_PER_RECORD:
        raise InputError(
            f"A record of {where} has shape {shape[1:]}, and the limit is "
            f"{MOST_VALUES_PER_RECORD:,} values. Make the records smaller."
        )


def check_table_size(rows: int, columns: int, where: str) -> None:
    """Refuses a table that is too large."""
    if columns > MOST_COLUMNS or rows > MOST_RECORDS or rows * columns > MOST_CELLS:
        raise InputError(
            f"{where} has at least {rows:,} rows of {columns:,} or more cells. The limits are "
            f"{MOST_COLUMNS:,} columns, {MOST_RECORDS:,} rows and {MOST_CELLS:,} cells. Use a "
            "part of it, or save numeric data as .npz."
        )


def check_row_length(characters: int, where: object, number: int) -> None:
    """Refuses a row of a table that is too long."""
    if characters > LONGEST_ROW:
        raise InputError(
            f"{where}, row {number} has more than {LONGEST_ROW:,} characters, the limit. Shorten "
            "it, close any open quote, and write one record a line."
        )
