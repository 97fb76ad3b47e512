"""Makes an evaluation's results, report and predictor appear together.

No storage renames several files at once. So an evaluation is written whole into the run's
`pending/` folder, and counts from the moment that one small file there says so. Copying it into
place can then be repeated until it succeeds, and meanwhile readers use the pending folder.
Whoever writes here holds the run's lease.
"""

from swag_dist.core.store.documents import locate, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import PREDICTOR_FILE, RunFolder, read_if_present


def _marker(run: RunFolder) -> Location:
    return run.pending.root / "committed.json"


def _destination(run: RunFolder) -> RunFolder | None:
    committed = read_if_present(_marker(run))
    if committed is None:
        return None
    return RunFolder(locate(run.root, committed["to"])) if committed["to"] else run


def current_evaluation(run: RunFolder) -> RunFolder:
    """The folder from which to read the run's results, report and predictor."""
    return run.pending if _destination(run) == run else run


def publish(run: RunFolder, out: RunFolder) -> None:
    """Make the pending evaluation that of `out`, which is the run or a folder inside it."""
    write_json(_marker(run), {"to": out.root.base.removeprefix(run.root.base).strip("/")})
    finish_publishing(run)


def finish_publishing(run: RunFolder) -> None:
    """Copy a committed evaluation into place, if there is one."""
    out, pending = _destination(run), run.pending
    if out is None:
        return
    files = pending.predictor.children()
    for name in files:
        if name != PREDICTOR_FILE:  # their names are new, so nothing in use is replaced
            (pending.predictor / name).copy_to(out.predictor / name, durable=True)
    # The old files go before any new one comes, so that no reader of the folder sees a mix.
    for stale in (out.results, out.report, out.figures):
        stale.delete()
    (pending.predictor / PREDICTOR_FILE).copy_to(out.predictor / PREDICTOR_FILE, durable=True)
    pending.config.copy_to(out.config, durable=True)
    pending.losses.copy_to(out.losses, durable=True)
    pending.figures.copy_tree(out.figures)
    pending.report.copy_to(out.report, durable=True)
    pending.results.copy_to(out.results, durable=True)
    for name in set(out.predictor.children()) - set(files):
        (out.predictor / name).delete()
    _marker(run).delete()
    pending.root.delete()
