"""Builds the trends for `compile-gate history` from committed baselines and results files. Needs no torch."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from compile_gate.checks.registry import headlines
from compile_gate.engine.options import Options
from compile_gate.engine.revisions.git import Repository
from compile_gate.errors import GateError, UsageError
from compile_gate.schema.baselines import Baseline, Store, readable_baseline
from compile_gate.schema.cases import pick
from compile_gate.schema.files import adapter
from compile_gate.schema.history import History, HistoryEntry, Point, Trend
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import Results
from compile_gate.text.wording import plural, suggest

_LOG = ("log", "--first-parent", "--reverse", "-z")
_BLOBS_AT_ONCE = 5000
_BLOBS_FOR_A_PROCESS = 10_000


class _Trends:
    """The trends collected so far, by runner and case, and a count of the baselines that could not be read."""

    def __init__(self) -> None:
        self.by_case: dict[tuple[str, str], dict[str, Trend]] = {}
        self.unreadable = 0

    def add(self, runner: str, case: str, facts: BaselineData, revision: HistoryEntry, measured: bool = False) -> None:
        """Add a point to the trend of each of a case's headline figures.

        A baseline adds a point only if the value or the torch version changed. A `measured` result always adds one.
        """
        trends = self.by_case.setdefault((runner, case), {})
        torch = facts.environment.torch
        for headline in headlines(facts):
            if headline.name not in trends:
                trends[headline.name] = Trend(runner, case, headline.name, headline.unit, headline.higher_is_better)
            points = trends[headline.name].points
            if measured or not points or (points[-1].value, points[-1].torch) != (headline.value, torch):
                points.append(Point(revision, headline.value, torch, measured))


def _revisions(repository: Repository) -> dict[str, HistoryEntry]:
    """Return the commits of the first-parent history by their hash, oldest first."""
    revisions = {}
    for place, entry in enumerate(repository.entries(*_LOG, "--format=%H %cs %s")):
        commit, date, subject = entry.split(" ", 2)
        revisions[commit] = HistoryEntry(place, commit, date, subject)
    return revisions


def _baseline_changes(repository: Repository, folder: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the commit, the file and the blob for each time that a baseline was added or modified.

    A merge commit counts as having made all the changes that it brought in.
    """
    flags = ("--format=%H", "--raw", "--no-abbrev", "--no-renames", "-m", "--root", "--diff-filter=AM")
    entries = iter(repository.entries("--literal-pathspecs", *_LOG, *flags, "--", str(folder)))
    commit = ""
    for raw_entry in entries:
        entry = raw_entry.lstrip("\n")
        if not entry.startswith(":"):
            commit = entry
            continue
        file = next(entries)  # git prints a change's modes and blobs, and then its file
        if file.endswith(".json"):
            yield commit, file, entry.split()[3]


def _read_part(repository: Repository, changes: list[tuple[HistoryEntry, str]]) -> _Trends:
    """Parse the baseline blobs in batches, and return their trends."""
    trends = _Trends()
    parse = adapter(Baseline).validate_json
    for start in range(0, len(changes), _BLOBS_AT_ONCE):
        revisions, blobs = zip(*changes[start : start + _BLOBS_AT_ONCE], strict=True)
        for revision, data in zip(revisions, repository.contents(blobs), strict=True):
            try:
                baseline: Baseline | None = parse(data or b"")
            except ValidationError:  # try the slower reader, which accepts all that `check` does, such as UTF-16
                baseline = readable_baseline(data)
            if baseline:
                trends.add(baseline.runner, baseline.id, baseline, revision)
            else:
                trends.unreadable += 1
    return trends


def _read_baselines(repository: Repository, folder: Path, revisions: dict[str, HistoryEntry]) -> _Trends:
    """Return the trends of all committed baselines. A long history is split by file among several processes."""
    by_file: dict[str, list[tuple[HistoryEntry, str]]] = defaultdict(list)
    for commit, file, blob in _baseline_changes(repository, folder):
        by_file[file].append((revisions[commit], blob))
    files = list(by_file.values())
    blobs = sum(map(len, files))
    count = min(os.cpu_count() or 1, 1 + blobs // _BLOBS_FOR_A_PROCESS)
    parts = [list(itertools.chain(*files[number::count])) for number in range(count)]
    if count == 1:
        return _read_part(repository, parts[0])
    trends = _Trends()
    with ProcessPoolExecutor(count) as pool:
        for part in pool.map(_read_part, [repository] * count, parts):
            trends.by_case |= part.by_case
            trends.unreadable += part.unreadable
    return trends


def read_history(root: Path, options: Options, store: Store, runs: Sequence[Results]) -> History:
    """Return the trends of the selected cases, from the baselines in git and the results in `runs`."""
    trends = _Trends()
    revisions: dict[str, HistoryEntry] = {}
    notes = []
    with suppress(GateError):  # without a repository or a commit, the results files can still be shown
        repository = Repository.around(root)
        revisions = _revisions(repository)
    if revisions and store.folder.resolve().is_relative_to(repository.top):
        trends = _read_baselines(repository, store.folder.resolve(), revisions)
        if trends.unreadable:
            notes.append(f"Left out, since damaged or from a later release: {plural(trends.unreadable, 'baseline')}.")
        if repository.is_shallow():
            notes.append("This clone is shallow. `git fetch --unshallow` brings the rest of the history.")
    for number, run in enumerate(runs):
        # A run whose commit is not in this branch's history is added at the end.
        at_the_end = HistoryEntry(len(revisions), run.commit or "")
        revision = revisions.setdefault(run.commit or f"#{number}", at_the_end)
        for case in run.cases:
            if case.measurement and not case.reused:
                trends.add(case.runner, case.id, case.measurement, revision, measured=True)
    ids = sorted({case for _, case in trends.by_case})
    if not ids:
        problem = f"No baseline in {store.folder} has been committed that can be read, and no results were given."
        raise UsageError(" ".join([problem, *notes]))
    wanted: set[str] = set()
    for pattern in options.patterns or ("*",):
        wanted.update(pick(pattern, ids))
    chosen = sorted(
        (runner, case) for runner, case in trends.by_case if case in wanted and options.runner in (None, runner)
    )
    if not chosen:
        hint = suggest(options.patterns[0], ids) if options.patterns else ""
        raise UsageError(f"-k and --runner leave no case that has a history.{hint}")
    found = [trend for key in chosen for trend in trends.by_case[key].values()]
    if runs:
        for trend in found:
            trend.points.sort(key=lambda point: point.revision.place)
    return History(found, len(revisions), notes)
