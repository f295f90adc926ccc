"""Drafts a schema for a table, to edit and then pass as --schema.

Example:
    tfdpsc schema --data=patients.csv --label=readmitted --schema=schema.json
"""

import dataclasses
import json
import sys
from pathlib import Path

from tfdpsc import files
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.launch.command import Command, Group, Options


@dataclasses.dataclass(frozen=True)
class SchemaFlags:
    """The draft.

    Attributes:
        schema: The file to write. By default the draft is printed.
    """

    schema: str | None = None


def _act(table: Source, options: Options) -> None:
    from tfdpsc.data.draft import draft_schema

    path = Path(options["schema"]).expanduser() if "schema" in options else None
    if path and path.exists():
        raise InputError(f"{path} exists, and may hold your edits. Give another --schema.")
    draft = draft_schema(table)
    if path is None:
        print(files.json_text(draft))
    else:
        with files.atomic_write(path, files.OWNER_ONLY) as file:
            file.write(f"{json.dumps(draft, indent=2, ensure_ascii=False)}\n".encode())
    print(
        "This draft comes from the data, and is NOT private. Replace its ranges, categories and "
        'classes with ones that you know without looking at the records. Then delete its "note", '
        "and --schema will take it.",
        file=sys.stderr,
    )


_UNFIT = ("schema", "test_data", "image_size", "image_column", "pixel_window")
COMMAND = Command("schema", __doc__, [Group(Source, without=_UNFIT), Group(SchemaFlags)], _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
