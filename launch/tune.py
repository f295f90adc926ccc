"""Searches learning rate, clip norm, batch size and steps, and ships the best model.

With labelled --public_data the search is free. Without, it is paid for out of --epsilon.

Example:
    tfdpsc tune --data=patients.csv --public_data=open.csv --label=readmitted --output_dir=out
"""

import dataclasses
from pathlib import Path

from tfdpsc.components.settings import Settings, peel
from tfdpsc.data.source import Source
from tfdpsc.launch import command
from tfdpsc.launch.command import Command, Group, Options, Output
from tfdpsc.launch.terminal import say, show_table, suggest
from tfdpsc.privacy.settings import SearchSpace


def _act(output: Output, options: Options) -> None:
    from tfdpsc.components import tuner
    from tfdpsc.launch import stages

    space, options = peel(SearchSpace, options)
    data, settings = stages.parsed(options)
    tuner.require_plain(settings)
    if settings.public.public_data is None:
        stages.perform("run", output, options, space)
        return

    settings.distribution.select_device()
    folder = Path(output.output_dir).expanduser()
    trials = _search_in_public(folder, "data" in options, data, settings, space)
    best, flagfile = tuner.options_of(trials[0]), folder / "best.flags"
    flagfile.write_text("".join(f"--{k}={v}\n" for k, v in best.items()))
    say(f"Nothing was spent on the search. Its best flags are in {flagfile}")
    options.pop("epochs", None)
    try:
        if "data" in options:
            stages.perform("run", output, options | best)
        else:
            flags = {"data": "PRIVATE_DATA", "output_dir": folder, **options, "flagfile": flagfile}
            suggest("to train with them", "run", **flags)
    finally:
        show_table(list(trials[0]), (list(trial.values()) for trial in trials))


def _search_in_public(
    folder: Path, has_private: bool, data: Source, settings: Settings, space: SearchSpace
) -> list[Options]:
    """Returns the trials, best first. Of the private data it uses only N."""
    from tfdpsc.components import public_data, tuner
    from tfdpsc.components.example_gen import ExampleGen
    from tfdpsc.components.inputs import ModelSource
    from tfdpsc.components.progress import Progress
    from tfdpsc.components.run import Run

    path = str(settings.public.public_data)

    def require_public(run: Run) -> None:
        public_data.checked_rows(run, public_data.source_like(data, path))

    with Progress() as progress, Run(folder, settings, progress).locked() as run:
        run.source = ModelSource(settings.model)
        if has_private:
            run.examples = next(ExampleGen(data=data).readings(run))
        public = dataclasses.replace(data, data=path, test_data=None)
        return tuner.search_in_public(run, public, space, require_public if has_private else None)


_GROUPS = [command.FOLDER, Group(SearchSpace), *map(Group, command.ON_ONE_DEVICE), command.DEVICE]
COMMAND = Command("tune", __doc__, _GROUPS, _act, (*command.DATA_FLAGS, "public_data", "trials"))

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
