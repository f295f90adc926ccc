"""Shows the size, latency and score of serving SCTD with fewer checkpoints. It spends nothing.

Example:
    tfdpsc thin --output_dir=out --keep=5,10
"""

import dataclasses
import tempfile
import timeit
from pathlib import Path
from typing import Any

from tfdpsc.errors import InputError, require_count
from tfdpsc.evaluation.performance import Curve
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say, show_table
from tfdpsc.serving import signatures

_READ_CHECKPOINTS = ("sctd", "sctd_soft", "de_sctd")
_CAVEAT = """\
Lower scores are better. They are exact figures from the test split, for the data's owner only, and
a choice made by looking at them is outside the privacy guarantee. Nothing was spent.
To apply one, run the pipeline with --serve_checkpoints=N. It does not train again, but if the run
is already calibrated it reads the calibration split again, which is a new spend."""


@dataclasses.dataclass(frozen=True)
class ThinFlags:
    """The run and the choices.

    Attributes:
        output_dir: A run that has finished training.
        keep: The numbers of checkpoints to try. All of them are tried too.
        method: sctd, sctd_soft or de_sctd. By default the run's own, if it is one of these.
        rows: The rows in a timed request.
    """

    output_dir: str
    keep: tuple[int, ...] = (2, 5, 10, 20)
    method: str | None = None
    rows: int = 32

    def __post_init__(self) -> None:
        require_count("--rows", self.rows, signatures.MOST_ROWS)
        for count in self.keep:
            require_count("Each of --keep", count)


def _act(flags: ThinFlags, _: Options) -> None:
    from tfdpsc.components.run import Run

    run = Run.load(Path(flags.output_dir).expanduser())
    settings, rates = run.settings, run.methods["rates"] if run.methods else None
    in_use = run.decision["score"] if run.decision else settings.method.method
    offered = [name for name in _READ_CHECKPOINTS if name in run.names]
    if not offered:
        raise InputError(f"There is nothing to thin: {in_use} reads no checkpoints, as SCTD does.")
    name = flags.method or (in_use if in_use in offered else offered[0])
    if name not in offered:
        raise InputError(f"For this run --method must be {' or '.join(offered)}, not {name!r}.")
    if settings.scoring.sctd_weighting == "empirical" and not rates:
        raise InputError("Empirical weights are not known yet. Run `tfdpsc evaluate` first.")
    if not len(test := run.examples.split("test")):
        raise InputError("The run has no test split. Train with --test_data or --test_fraction.")

    selector, methods = run.selector(), {}
    most = max(len(member.positions) for member in selector.members)
    for count in sorted({most, *(min(count, most) for count in flags.keep)}):
        scoring = dataclasses.replace(settings.scoring, serve_checkpoints=count)
        methods[str(count)] = selector.method(name, settings.loss, scoring, rates)
    labels, scores = selector.score_records(test.take(test.has_label), methods)
    rows = []
    for key, method in methods.items():
        quality = Curve.of(scores[key].score, scores[key].top_class == labels).metrics()
        costs = _costs(selector, method, flags.rows)
        rows.append([int(key), *costs, quality["normalized_score"], quality["aurc"]])
    say(f"{name}, with requests of {flags.rows} rows on this machine:")
    show_table(["Checkpoints", "Size (MB)", "Latency (ms)", "Normalized score", "AURC"], rows)
    print(f"\n{_CAVEAT}")


def _costs(selector: Any, method: Any, rows: int) -> tuple[str, str]:
    """Returns the megabytes of the method's export, and its milliseconds for one request."""
    from tfdpsc.selection.rules import SingleThreshold
    from tfdpsc.serving.predictions import LocalSession
    from tfdpsc.serving.saved_model import write_saved_model

    with tempfile.TemporaryDirectory() as scratch:
        write_saved_model(selector, method, SingleThreshold(method.bound), Path(scratch))
        size = sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file())
        session = LocalSession(Path(scratch))
    request = signatures.by_name(selector.schema.synthetic_inputs(rows))
    timer = timeit.Timer(lambda: session.run(signatures.DEFAULT, request))
    timer.timeit(1)  # The first run optimises the graph.
    count, seconds = timer.autorange()
    return f"{size / 1e6:.2f}", f"{seconds / count * 1e3:.2f}"


COMMAND = Command("thin", __doc__, [Group(ThinFlags)], _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
