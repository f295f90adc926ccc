"""`tfdpsc tune`."""

import dataclasses
import sys
from pathlib import Path

from tfdpsc.components.settings import Settings, peel
from tfdpsc.data.source import Source
from tfdpsc.launch.command import Command, Group, Options, require
from tfdpsc.launch.stages import DEVICE, PIPELINE_GROUPS, Output, parsed, run_stage
from tfdpsc.privacy.settings import SearchSpace

_BEST_FLAGS = "best.flags"


def _act(options: Options) -> None:
    from tfdpsc.components import tuner

    folder = Path(require(options, "output_dir", "a folder for the results")).expanduser()
    space, options = peel(SearchSpace, options)
    data, settings = parsed(peel(Output, options)[1])
    tuner.require_plain(settings)
    if settings.public.public_data is None:
        run_stage("export", False, options, space)
        return

    settings.distribution.select_device()
    best = _search_in_public(folder, "data" in options, data, settings, space)
    (folder / _BEST_FLAGS).write_text("".join(f"--{k}={v}\n" for k, v in best.items()))
    print(f"\nNothing was spent on the search. Its best flags are in {folder / _BEST_FLAGS}\n")
    if "data" in options:
        options.pop("epochs", None)
        run_stage("export", False, {**options, **best})


def _search_in_public(
    folder: Path, has_private: bool, data: Source, settings: Settings, space: SearchSpace
) -> Options:
    """Shows the trials, and returns the best one's flags. Of the private data it uses only N."""
    from tfdpsc.components import public_data, tuner
    from tfdpsc.components.example_gen import ExampleGen
    from tfdpsc.components.inputs import ModelSource
    from tfdpsc.components.progress import Progress
    from tfdpsc.components.run import Run
    from tfdpsc.launch import terminal

    path = str(settings.public.public_data)

    def require_public(run: Run) -> None:
        public_data.checked_rows(run, public_data.source_like(data, path))

    with Progress() as progress, Run(folder, settings, progress).locked() as run:
        run.source = ModelSource(settings.model)
        if has_private:
            run.examples = next(ExampleGen(data=data).readings(run))
        public = dataclasses.replace(data, data=path, test_data=None)
        trials = tuner.search_in_public(run, public, space, require_public if has_private else None)
    terminal.show_table(list(trials[0]), (list(trial.values()) for trial in trials))
    return tuner.options_of(trials[0])


COMMAND = Command(
    "tune",
    "Searches learning rate, clip norm, batch size and steps, and ships the best model. With "
    "labelled --public_data the search is free. Without, it is paid for out of --epsilon.",
    [Group(Output, without=("dry_run",)), Group(SearchSpace), *PIPELINE_GROUPS[1:-1], DEVICE],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
