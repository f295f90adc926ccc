"""Shows the size, latency and score of serving SCTD with fewer checkpoints. It spends nothing.

Example:
    tfdpsc thin --output_dir=out --keep=5,10
"""

import dataclasses
from pathlib import Path

from tfdpsc.errors import InputError, require_count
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
    settings = run.settings
    in_use = run.decision["score"] if run.decision else settings.method.method
    name = _method_name(flags.method, in_use, run.names)
    rates = run.methods["rates"] if run.methods else None
    if settings.scoring.sctd_weighting == "empirical" and not rates:
        raise InputError("Empirical weights are not known yet. Run `tfdpsc evaluate` first.")

    test = run.examples.split("test")
    if not len(test):
        raise InputError(
            "The run has no test split to score the choices on. Train with --test_data, or with "
            "--test_fraction above 0."
        )
    from tfdpsc.selection.scores import make_method
    from tfdpsc.serving import thinning

    selector = run.selector()
    most = max(len(member.positions) for member in selector.members)
    methods = {}
    for count in sorted({most, *(min(count, most) for count in flags.keep)}):
        scoring = dataclasses.replace(settings.scoring, serve_checkpoints=count)
        methods[count] = make_method(name, selector.members, settings.loss, scoring, rates)

    say(f"{name}, with requests of {flags.rows} rows on this machine:")
    rows = (
        [c.checkpoints, f"{c.size / 1e6:.2f}", f"{c.latency * 1e3:.2f}", c.normalized_score, c.aurc]
        for c in thinning.compare(selector, methods, test, flags.rows)
    )
    show_table(["Checkpoints", "Size (MB)", "Latency (ms)", "Normalized score", "AURC"], rows)
    print(f"\n{_CAVEAT}")


def _method_name(asked: str | None, in_use: str, names: tuple[str, ...]) -> str:
    offered = [name for name in _READ_CHECKPOINTS if name in names]
    if not offered:
        raise InputError(
            f"The run's method, {in_use}, reads no checkpoints, so there is nothing to thin. "
            f"Thinning applies to {', '.join(_READ_CHECKPOINTS)}."
        )
    if asked not in (None, *offered):
        raise InputError(f"For this run --method must be {' or '.join(offered)}, not {asked!r}.")
    return asked or (in_use if in_use in offered else offered[0])


COMMAND = Command("thin", __doc__, [Group(ThinFlags)], _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
