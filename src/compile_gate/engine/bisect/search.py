"""Runs `compile-gate bisect`: checks out each commit outside the working tree, and compares it with the GOOD commit."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from compile_gate.checks.registry import CHECKS, TIMED, checks_among
from compile_gate.config.checks import Rules
from compile_gate.config.project import Project
from compile_gate.engine.bisect import candidates
from compile_gate.engine.bisect.candidates import Candidates, Standing
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.options import Options
from compile_gate.engine.regions.run_regions import with_regions
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.revisions.git import Commit
from compile_gate.engine.run import Progress
from compile_gate.engine.run_in_workers import run_in_workers
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers import device
from compile_gate.engine.workers.process import Cancelled, WorkerError
from compile_gate.engine.workspace import Workspace, open_workspace
from compile_gate.errors import UsageError
from compile_gate.schema.cases import CaseSpec, command_of, pick
from compile_gate.schema.results import CaseResult
from compile_gate.text.wording import listed, plural, quote, suggest

_MAX_LISTED = 20
# Multipliers of the latency rule's `processes` and `time_budget`. An inconclusive commit is retried with the next one.
_EFFORTS = (1, 3)


@dataclass(frozen=True)
class Outcome:
    """The result of a bisection: the lines to print, and whether the first bad commit was found."""

    lines: list[str]
    found: bool = False
    context: Sequence[CaseResult] = ()  # the failed cases of the earliest commit that is known to be bad


def _strict_rules(rules: Rules, effort: int) -> Rules:
    """Return the rules with every active check set to fail, and the timing effort multiplied by `effort`.

    A regression that would normally only warn still makes a commit bad. An inconclusive time does not.
    """
    changed = {check: rules.of(check).model_copy(update={"severity": "fail"}) for check in rules.active()}
    latency = {"processes": rules.latency.processes * effort, "time_budget": rules.latency.time_budget * effort}
    changed["latency"] = changed.get("latency", rules.latency).model_copy(update=latency | {"inconclusive": "warn"})
    plugins = {
        name: rule.model_copy(update={"severity": "fail"}) if rule.severity == "warn" else rule
        for name, rule in rules.plugins.items()
    }
    return rules.model_copy(update=changed | {"plugins": plugins})


class _Bisection:
    """One search for the first bad commit between GOOD and BAD."""

    def __init__(self, workspace: Workspace, good: Commit, parents: dict[str, list[str]], progress: Progress) -> None:
        self._workspace = workspace
        self._parents = parents
        self._progress = progress
        self._runner = Runner.of(workspace, device.inspect(workspace.launcher, workspace.options.device), 1)
        self._repository = good.repository
        self._revisions: dict[str, BaseRevision] = {}
        self._good = good.commit
        self.suspects = Candidates(parents)
        self._checks = workspace.options.checks - {"baseline"}
        self._wanted: frozenset[str] = frozenset()  # the checks that fail at BAD
        self._results: dict[str, list[CaseResult]] = {}

    def _revision(self, commit: str) -> BaseRevision:
        if commit not in self._revisions:
            store = self._workspace.options.store(self._workspace.project)
            self._revisions[commit] = BaseRevision(self._workspace, Commit(self._repository, commit), store, commit)
        return self._revisions[commit]

    def _title(self, commit: str) -> str:
        return f"{commit[:12]} {self._repository.text('log', '-1', '--format=%s', commit)}"

    def _select(self, bad: BaseRevision) -> None:
        """Choose the cases of the BAD commit that match `-k`."""
        cases: dict[str, CaseSpec] = {}
        for file in bad.suites():
            with suppress(WorkerError):  # if no other suite has a matching case, the error below reports that
                cases |= bad.cases_in(file)
        patterns = self._workspace.options.patterns or ("*",)
        picked: list[str] = []
        for pattern in patterns:
            picked += pick(command_of(pattern) or pattern, list(cases))
        self._cases = [cases[case_id] for case_id in dict.fromkeys(picked)]
        if not self._cases:
            problem = "matches no case that BAD can import"
            raise UsageError(f"-k {', '.join(patterns)}: {problem}.{suggest(patterns[0], list(cases))}")
        self._ids = list(cases)

    def _case_config(self, spec: CaseSpec, effort: int) -> CaseConfig:
        runner = self._runner
        rules = self._workspace.project.config.rules_for([*self._ids, spec.id], runner.key)[spec.id]
        rules = _strict_rules(rules, effort)
        return CaseConfig(
            spec=spec,
            runner=runner.key,
            environment=runner.environment,
            rules=rules,
            checks=rules.active(self._checks),
            plugins=self._workspace.plugins,
            pairing="against",
            against=True,
            cases=len(self._cases),
            capacity=runner.capacity,
            gpus=len(runner.machine.gpus),
            footprint_bytes=runner.expected_footprint(spec.id, None),
        )

    def _measure(self, commit: str, case: CaseSpec, effort: int) -> Sequence[CaseResult | None]:
        """Run one case at a commit, and compare it with GOOD. A command's result is followed by its regions'.

        The only result is None if there is no trustworthy one.
        """
        revision = self._revision(commit)
        good = self._revision(self._good)
        configure = partial(self._case_config, effort=effort)
        try:
            found = revision.find([case.id], case.suite_file)
            if not found:
                return [None]
            load, spec = found
            case_config = configure(spec)
            result, inputs = run_in_workers(self._runner, case_config, load, good)
            if inputs and revision.doubt(inputs):  # it may have run code that was built from the working tree
                return [None]
            result, *regions = with_regions(self._runner, case_config, load, result, configure, good)
        except (WorkerError, UsageError):
            return [None]
        # A region that is new since GOOD has no costs to compare, so it counts only if it is wrong.
        comparable = [region for region in regions if region.reference or region.wrong or not region.measurement]
        return [result, *comparable]

    def _try(self, commit: str, efforts: Sequence[int] = _EFFORTS) -> Standing:
        """Run the cases at a commit and classify it, retrying with more effort while its times are inconclusive."""
        for effort in efforts:
            results: list[CaseResult | None] = []
            for case in self._cases:
                results += self._measure(commit, case, effort)
            self._results[commit] = [result for result in results if result and candidates.worse_checks(result)]
            found = candidates.standing(results, self._wanted)
            if found != "unsure":
                break
        self._progress.say(f"{found}: {self._title(commit)}")
        return found

    def _limit_to_failures(self, results: list[CaseResult]) -> None:
        """Limit the search to the cases that failed at BAD, and note which checks failed.

        Timing is expensive, so the timed checks are dropped unless one of them is among those failures. So are the
        checks of plugins, which earlier commits may lack.
        """
        failed = {command_of(result.id) or result.id for result in results}
        self._cases = [case for case in self._cases if case.id in failed]
        self._wanted = frozenset().union(*map(candidates.worse_checks, results))
        if not self._wanted & TIMED:
            self._checks -= TIMED
        self._checks &= self._wanted.union(CHECKS)

    def cannot_tell(self, reason: str) -> Outcome:
        """Return the outcome of a search that ended without an answer, with the commits that remain."""
        left = self.suspects.left
        lines = [f"Cannot tell: {reason}.", f"{plural(len(left), 'commit')} left:"]
        lines += [*map(self._title, left[-_MAX_LISTED:]), f"{self._last_good(left[0])}..{left[-1]}"]
        return Outcome(lines, context=self._results.get(self.suspects.earliest_bad, ()))

    def _last_good(self, first: str) -> str:
        """Return the commit's first parent within the searched range, or else GOOD."""
        for parent in self._parents[first]:
            if parent in self._parents:
                return parent
        return self._good

    def run(self) -> Outcome:
        """Confirm that BAD is bad and GOOD is good, then bisect between them."""
        bad = self.suspects.earliest_bad
        self._select(self._revision(bad))
        found = self._try(bad)
        if found != "bad":
            reasons = {"good": "is no worse than GOOD", "unsure": "is not provably slower than GOOD"}
            return self.cannot_tell(f"BAD {reasons.get(found, 'cannot be run beside GOOD')}, so no commit is blamed")
        self._limit_to_failures(self._results[bad])
        found = self._try(self._good)
        if found == "bad":
            return self.cannot_tell("GOOD fails by itself")
        if found != "good":
            return self.cannot_tell("GOOD cannot be confirmed")
        for commit in iter(self.suspects.next, None):
            self.suspects.learn(commit, self._try(commit))
        if len(self.suspects.left) > 1:
            return self.cannot_tell("the others cannot run, or their times stay in doubt")
        first = self.suspects.earliest_bad
        # One noisy timing could have misled the search, so time the first bad commit and its parent again.
        if self._wanted & TIMED:
            parent_again = self._try(self._last_good(first))
            first_again = self._try(first)
            if parent_again != "good" or first_again != "bad":
                self.suspects = Candidates(self._parents)
                return self.cannot_tell(f"the times of {first[:12]} and its parent did not repeat")
        worse: set[str] = set()
        for result in self._results[first]:
            worse |= candidates.worse_checks(result)
        checks = listed([quote(check) for check in checks_among(worse) if check in worse])
        lines = [f"The first commit that is worse in {checks}:", self._title(first), first]
        return Outcome(lines, found=True, context=self._results[first])


def search(project: Project, options: Options, good_ref: str, bad_ref: str, progress: Progress) -> Outcome:
    """Find the first commit between `good_ref` and `bad_ref` that is worse than `good_ref`.

    Only descendants of GOOD are tried, so a regression from a branch that forked earlier is blamed on its merge commit.
    """
    good = Commit.find(project.root, good_ref)
    bad = Commit.find(project.root, bad_ref)
    words = ("rev-list", "--parents", "--ancestry-path", "--topo-order", "--reverse", f"{good.commit}..{bad.commit}")
    parents = {}
    for line in good.repository.text(*words).splitlines():
        commit, *commit_parents = line.split()
        parents[commit] = commit_parents
    if not parents:
        raise UsageError(f"{good_ref} is not an earlier commit in the history of {bad_ref}. Give GOOD first.")
    options = dataclasses.replace(options, against=good.commit)
    with open_workspace(project, options) as workspace, workspace.heartbeat.beating(progress.still_working):
        if workspace.plugins.problems:
            return Outcome(["Cannot tell.", *workspace.plugins.problems])
        try:
            bisection = _Bisection(workspace, good, parents, progress)
        except Cancelled:
            return Outcome(["Cannot tell: the search was stopped."])
        try:
            return bisection.run()
        except Cancelled:
            return bisection.cannot_tell("the search was stopped")
        except WorkerError as error:
            return bisection.cannot_tell(f"BAD cannot be laid out ({error})")
