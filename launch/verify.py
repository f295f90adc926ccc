"""`tfdpsc verify`."""

import dataclasses
import sys
from pathlib import Path

from tfdpsc.launch.command import Command, Group, Options, require


@dataclasses.dataclass(frozen=True)
class Shipped:
    """The model.

    Attributes:
        model_dir: One version's folder, such as out/serving/1, or an output folder.
        keras_file: The model.keras to check, if it is not in the version's output folder.
    """

    model_dir: str
    keras_file: str | None = None


def _act(options: Options) -> None:
    from tfdpsc.privacy import report_text, verification

    folder = Path(require(options, "model_dir", "a folder such as out/serving/1")).expanduser()
    named = Shipped(**options).keras_file
    keras_file = Path(named).expanduser() if named else None
    report = verification.verify(folder, keras_file)
    shipment = verification.locate(folder, keras_file)
    print(report_text.render_text(report))
    print(f"VERIFIED: {'; '.join(verification.checked(report, shipment))}.")
    for warning in verification.warnings(report):
        print(f"WARNING: {warning}")
    print(f"Checksum, to compare with the owner's privacy.json: {report['checksum']}")
    print("\nThis cannot check:")
    for point in verification.unchecked(report, shipment):
        print(f"  - {point}")


COMMAND = Command(
    "verify",
    "Recomputes a shipped model's privacy report. Exits with status 3 if a file was altered, or "
    "the report contradicts itself.",
    [Group(Shipped)],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
