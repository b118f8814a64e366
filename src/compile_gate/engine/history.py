"""`history`: the baselines of every commit that changed one, and any results files, as trends. It needs no torch."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from compile_gate.engine.options import Options
from compile_gate.engine.revisions.git import Repository
from compile_gate.judge.case import headlines
from compile_gate.records.baselines import Baseline, Store
from compile_gate.records.cases import pick
from compile_gate.records.errors import GateError, UsageError
from compile_gate.records.files import adapter
from compile_gate.records.history import History, Point, Revision, Trend
from compile_gate.records.measurement import Facts
from compile_gate.records.results import Results
from compile_gate.records.wording import plural, suggest

_LOG = ("log", "--first-parent", "--reverse", "--no-show-signature", "-z")
_BLOBS_AT_ONCE = 5000


class _Trends:
    def __init__(self) -> None:
        self.by_case: dict[tuple[str, str], dict[str, Trend]] = {}

    def add(self, runner: str, case: str, facts: Facts, revision: Revision, measured: bool = False) -> None:
        trends, torch = self.by_case.setdefault((runner, case), {}), facts.environment.torch
        for each in headlines(facts):
            if each.name not in trends:
                trends[each.name] = Trend(runner, case, each.name, each.unit, each.higher_is_better)
            points = trends[each.name].points
            if measured or not points or (points[-1].value, points[-1].torch) != (each.value, torch):
                points.append(Point(revision, each.value, torch, measured))


def _revisions(repository: Repository) -> dict[str, Revision]:
    entries = (entry.split(" ", 2) for entry in repository.entries(*_LOG, "--format=%H %cs %s"))
    return {commit: Revision(place, commit, date, subject) for place, (commit, date, subject) in enumerate(entries)}


def _changes(repository: Repository, folder: Path) -> Iterator[tuple[str, str]]:
    """The commit and the blob of each baseline that was written. A merge counts with all that it brought in."""
    flags = ("--format=%H", "--raw", "--no-abbrev", "--no-renames", "-m", "--root", "--diff-filter=AM")
    entries = iter(repository.entries("--literal-pathspecs", *_LOG, *flags, "--", str(folder)))
    commit = ""
    for entry in (each.lstrip("\n") for each in entries):
        if not entry.startswith(":"):
            commit = entry
        elif next(entries).endswith(".json"):
            yield commit, entry.split()[3]


def _add_baselines(trends: _Trends, repository: Repository, folder: Path, revisions: dict[str, Revision]) -> int:
    """Returns how many could not be read."""
    changes, unreadable, parse = list(_changes(repository, folder)), 0, adapter(Baseline).validate_json
    for start in range(0, len(changes), _BLOBS_AT_ONCE):
        commits, blobs = zip(*changes[start : start + _BLOBS_AT_ONCE], strict=True)
        for commit, data in zip(commits, repository.contents(blobs), strict=True):
            try:
                baseline = parse(data or b"")
            except ValidationError:
                unreadable += 1
            else:
                trends.add(baseline.runner, baseline.id, baseline, revisions[commit])
        gc.freeze()  # or the collector would walk all the points again and again
    return unreadable


def read_history(root: Path, options: Options, store: Store, runs: Sequence[Results]) -> History:
    trends, revisions, notes = _Trends(), dict[str, Revision](), []
    with suppress(GateError):  # without a repository or a commit, there are still the results
        revisions = _revisions(repository := Repository.around(root))
    if revisions and store.folder.resolve().is_relative_to(repository.top):
        if unreadable := _add_baselines(trends, repository, store.folder.resolve(), revisions):
            notes.append(f"Left out, since damaged or from a later release: {plural(unreadable, 'baseline')}.")
        if repository.is_shallow():
            notes.append("This clone is shallow. `git fetch --unshallow` brings the rest of the history.")
    for number, run in enumerate(runs):  # those of another branch come last, in the order given
        revision = revisions.setdefault(run.commit or f"#{number}", Revision(len(revisions), run.commit or ""))
        for case in run.cases:
            if case.measurement and not case.reused:
                trends.add(case.runner, case.id, case.measurement, revision, measured=True)
    ids = sorted({case for _, case in trends.by_case})
    if not ids:
        raise UsageError(f"No baseline in {store.folder} has been committed, and no results were given.")
    wanted = {each for pattern in options.patterns or ("*",) for each in pick(pattern, ids)}
    chosen = sorted(key for key in trends.by_case if key[1] in wanted and options.runner in (None, key[0]))
    if not chosen:
        hint = suggest(options.patterns[0], ids) if options.patterns else ""
        raise UsageError(f"-k and --runner leave no case that has a history.{hint}")
    found = [trend for key in chosen for trend in trends.by_case[key].values()]
    for trend in found if runs else ():
        trend.points.sort(key=lambda point: point.revision.place)
    return History(found, len(revisions), notes)
