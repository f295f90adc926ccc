"""What steps hand to each other: a folder, and a few JSON properties."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdpsc.privacy.events import Spend


@dataclasses.dataclass(frozen=True)
class Artifact:
    """One output of one finished execution.

    Attributes:
        kind: Its type, such as `Examples` or `Model`.
        path: `<component>/<output key>/<execution id>` under the pipeline's root.
        token: Unique to the execution, as equal inputs do not give equal noise.
        spends: Every spend that it depends on, by ledger id.
    """

    kind: str
    path: Path
    token: str
    properties: Mapping[str, Any]
    spends: Mapping[str, Spend]

    def __getitem__(self, name: str) -> Any:
        return self.properties[name]


def bless(folder: Path, problems: list[str]) -> dict[str, Any]:
    """Writes TFX's marker, and returns a blessing's properties."""
    (folder / ("NOT_BLESSED" if problems else "BLESSED")).touch()
    return {"blessed": not problems, "problems": problems}
