"""Shows what a ledger has spent and has left.

Example:
    tfdpsc budget --output_dir=out
"""

import dataclasses
import math
from pathlib import Path

from tfdpsc.errors import InputError, require_positive
from tfdpsc.files import json_text
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import show_table


@dataclasses.dataclass(frozen=True)
class BudgetFlags:
    """The ledger.

    Attributes:
        ledger: A shared ledger file.
        output_dir: In its place, the ledger that an output folder charges.
        set_total_epsilon: Change the ledger's limit, when the grant has changed.
        json: Print the totals as JSON.
    """

    ledger: str | None = None
    output_dir: str | None = None
    set_total_epsilon: float | None = None
    json: bool = False


def _act(flags: BudgetFlags, _: Options) -> None:
    from tfdpsc.privacy.budget import largest_next_epsilon
    from tfdpsc.privacy.ledger import Ledger
    from tfdpsc.privacy.report import finite_or_none, renyi_fallback
    from tfdpsc.privacy.report_text import name_accountant

    if (flags.ledger is None) == (flags.output_dir is None):
        raise InputError("Give either --ledger=FILE or --output_dir=FOLDER.")
    path = Path(flags.ledger or str(flags.output_dir)).expanduser()
    ledger = Ledger(path) if flags.ledger else Ledger.of(path)
    if flags.output_dir and (shared := ledger.read().shared):
        ledger = Ledger(Path(shared))
    if not (ledger.read().entries or ledger.path.is_file()):
        raise InputError(f"There is no ledger at {ledger.path}. Check the path.")
    if flags.set_total_epsilon is not None:
        require_positive("set_total_epsilon", flags.set_total_epsilon)
        with ledger.editing() as state:
            state.total_epsilon = flags.set_total_epsilon

    state = ledger.read()
    state.drop_orphans()
    spent, limit = state.epsilon, finite_or_none(state.limit)
    left = None if limit is None else max(0.0, limit - spent)
    next_run = None if limit is None else math.floor(largest_next_epsilon(state) * 100) / 100
    if flags.json:
        totals = {"spent": finite_or_none(spent), "total": limit, "left": left}
        totals |= {"next_run": next_run, "delta": state.delta}
        print(json_text({"format_version": 1, **totals}))
        return
    at_delta = ""
    if state.delta:
        falls_back = renyi_fallback(state.spends, [], state.delta, state.accountant)
        at_delta = f" at δ = {state.delta:g} ({name_accountant(state.accountant, falls_back)})"
    print(f"Spent: ε = {spent:g}{at_delta}")
    if limit is None:
        print("Left: no limit is set" if spent else "Left: the first run's ε will be the limit")
    else:
        print(f"Left: ε = {left:.6g} of {limit:g}")
        fits = f"Spends add up to less than their sum, so a run at --epsilon={next_run:g} fits"
        print(fits if next_run else "No further run fits")
    rows = (
        [e.time[:16].replace("T", " "), Path(e.folder).name, e.spend.purpose, e.spend.event]
        for e in state.entries.values()
    )
    show_table(["Time (UTC)", "Folder", "Purpose", "Event"], rows)


COMMAND = Command("budget", __doc__, [Group(BudgetFlags)], _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
