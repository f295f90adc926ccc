"""Opens an output folder: for writing, under its lock and with its ledgers, or only to read."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from tfdpsc.components.distributed.chief import Chief
from tfdpsc.components.orchestration.component import Observer
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.errors import InputError
from tfdpsc.privacy.ledger import Account, Ledger
from tfdpsc.training.replicas import ReplicaGroup

_LOG = logging.getLogger(__name__)


@contextlib.contextmanager
def open_folder(
    output_dir: Path,
    ledger: str | None = None,
    total_epsilon: float | None = None,
    observer: Observer | None = None,
    chief: Chief | None = None,
) -> Iterator[Runner]:
    """Locks an output folder and yields its runner. Reservations that go unused are taken back."""
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        (output_dir / "pipeline").mkdir(mode=0o700, exist_ok=True)
        (output_dir / "pipeline").chmod(0o700)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"Cannot use {output_dir} as the output folder: {error.strerror}. Give another "
            "--output_dir."
        ) from error
    lock = filelock.FileLock(output_dir / "pipeline" / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is using {output_dir}. Wait for it, or give another --output_dir."
        ) from None
    try:
        shared = Path(ledger).expanduser() if ledger else None
        account = Account(output_dir, shared, total_epsilon)
        if shared and not shared.exists():
            _start_ledger(shared, output_dir, total_epsilon)
        account.cancel_unstarted()
        try:
            yield Runner(
                output_dir, account, observer or Observer(), chief or Chief(ReplicaGroup())
            )
        finally:
            with contextlib.suppress(OSError):  # On a full disk, the next run takes them back.
                account.cancel_unstarted()
    finally:
        lock.release()


def read_folder(output_dir: Path) -> Runner:
    """Returns a runner for stored artifacts alone. It takes no lock, and writes nothing."""
    return Runner(output_dir, Account(output_dir), Observer(), Chief(ReplicaGroup()))


def _start_ledger(given: Path, output_dir: Path, total_epsilon: float | None) -> None:
    """Says that a shared ledger is new. Refuses a relative path that seems to mean an older one."""
    if not given.is_absolute():
        near = [folder / given for folder in (*Path.cwd().parents, *output_dir.absolute().parents)]
        for path in output_dir.absolute().parent.glob("*/ledger.json"):
            with contextlib.suppress(InputError):  # A neighbour's damage is no concern of this run.
                near.append(Path(Ledger(path).read().shared or ""))
        if older := next((p for p in near if p.name == given.name and p.is_file()), None):
            raise InputError(
                f"There is no ledger {given} in {Path.cwd()}, but there is {older}. Give the full "
                "path of the one that you mean, be it that one or a new one."
            )
    limit = f"ε = {total_epsilon:g}" if total_epsilon else "its first run's ε"
    _LOG.warning(
        "%s is a new ledger, with nothing spent. Its limit is %s.", given.absolute(), limit
    )
