"""Renders the report of `explain`: what to fix first, a tree of the model's modules, and where its time goes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from compile_gate.report import figures, plain, tuning, view
from compile_gate.report.templating import template
from compile_gate.report.text import one_line
from compile_gate.schema.measurement import Anatomy
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.sources import Share
from compile_gate.text.quantities import show
from compile_gate.text.wording import plural

MAX_FINDINGS = 30
_LEAST_TIME_SHARE = 0.02  # a module with less of a call's time is left out of the tree
_BAR_WIDTH = 30
_MAX_TABLE_ROWS = 10
_MAX_TREE_ROWS = 40
_MAX_TREE_DEPTH = 20


@dataclass
class ModuleNode:
    """A module in the tree of the model. Its times include its children's, and are shares of the whole call."""

    name: str
    compiled: float = 0.0
    eager: float = 0.0
    children: dict[str, "ModuleNode"] = field(default_factory=dict)

    @property
    def time(self) -> float:
        return self.compiled + self.eager

    @property
    def bar(self) -> str:
        return "█" * round(_BAR_WIDTH * self.compiled) + "░" * round(_BAR_WIDTH * self.eager)

    def pruned(self) -> "ModuleNode":
        """Return the tree without tiny modules. A module whose time is all in one child is merged with that child."""
        children = [child.pruned() for child in self.children.values() if child.time >= _LEAST_TIME_SHARE]
        children.sort(key=lambda child: -child.time)
        if self.name and len(children) == 1 and children[0].time > self.time - _LEAST_TIME_SHARE:
            return ModuleNode(f"{self.name}.{children[0].name}", self.compiled, self.eager, children[0].children)
        return ModuleNode(self.name, self.compiled, self.eager, {child.name: child for child in children})


def module_tree(shares: Sequence[Share]) -> ModuleNode:
    """Return the tree of modules, with each line's share of the time added to its module and all that contain it."""
    root = ModuleNode("")
    for share in shares:
        path, has_class, _ = share.source.module.partition(" (")  # as in "layers.0 (Block)"
        nodes = [root]
        if has_class:
            for name in path.split(".")[:_MAX_TREE_DEPTH]:
                nodes.append(nodes[-1].children.setdefault(name, ModuleNode(name)))
        for node in nodes:
            if share.compiled:
                node.compiled += share.time
            else:
                node.eager += share.time
    root = root.pruned()
    root.name = "the whole call"
    return root


def _walk(node: ModuleNode, depth: int = 0) -> Iterator[tuple[str, ModuleNode]]:
    """Yield each node with its indented name, parents first."""
    yield "  " * depth + one_line(node.name, 60), node
    for child in node.children.values():
        yield from _walk(child, depth + 1)


def tree_lines(shares: Sequence[Share]) -> list[str]:
    """Return the tree of modules as text, with a bar for each module's time."""
    rows = list(_walk(module_tree(shares)))[:_MAX_TREE_ROWS]
    width = max(len(name) for name, _ in rows)
    return [f"{name:{width}} {show(node.time, '%'):>5} {node.bar}".rstrip() for name, node in rows]


def _payoff(case: CaseResult, anatomy: Anatomy) -> str:
    """Return a sentence, after a space, on how many calls it takes until compiling has saved as much as it cost."""
    timing = case.measurement.timing if case.measurement else None
    compile_us = 1e6 * sum(sum(frame.seconds.values()) for frame in anatomy.compiles)
    if timing is None or timing.eager is None or not compile_us:
        return ""
    saved_us = timing.eager.latency_us - timing.subject.latency_us
    if saved_us <= 0:
        return f" The {show(compile_us, 'us')} of compiling never pay."
    calls = plural(math.ceil(compile_us / saved_us), "call")
    return f" The {show(compile_us, 'us')} of compiling have paid after {calls}."


def summary(case: CaseResult, anatomy: Anatomy) -> str:
    """Return a few sentences on how much of the case is compiled, and how fast it is."""
    breaks = plural(len(anatomy.breaks), "graph break")
    if anatomy.compiled_time is None:  # a command, whose regions are timed in its place
        graphs = "its graphs"
        if case.measurement and case.measurement.compile_cost:
            cost = case.measurement.compile_cost
            graphs = f"{plural(cost.graphs, 'graph')} in {show(cost.time_s * 1e6, 'us')}"
        text = f"It compiled {graphs}, and has {breaks}."
        if anatomy.step_share is None:
            return text
        return f"{text} About {show(1 - anatomy.step_share, '%')} of its step is not compiled."
    text = f"{show(anatomy.compiled_time, '%')} of its time runs compiled"
    operator_share = view.compiled_share(case)
    if operator_share:
        text += f", and {operator_share} of its operators"
    text += f". It has {breaks}."
    latency = figures.named_row(case, "latency").now
    speedup = figures.named_row(case, "speedup").now
    if latency and speedup:
        text += f" A call takes {latency}, which is {speedup} eager's speed.{_payoff(case, anatomy)}"
    elif latency:
        text += f" A call takes {latency}."
    if anatomy.step_share is not None:
        text += f" Its calls take about {show(anatomy.step_share, '%')} of the script's step."
    return text


def line_rows(anatomy: Anatomy) -> list[tuple[str, ...]]:
    """Return the table of the source lines that take most time. The first row is the header."""
    rows: list[tuple[str, ...]] = [("module", "line", "time", "runs")]
    located = [share for share in anatomy.shares if any(share.source.identity)]
    for share in located[:_MAX_TABLE_ROWS]:
        line = str(share.source.inside or share.source.location or "")
        runs = "compiled" if share.compiled else "eager"
        rows.append((share.source.module, line, show(share.time, "%"), runs))
    return rows


def compile_rows(anatomy: Anatomy) -> list[tuple[str, ...]]:
    """Return the table of the functions that took longest to compile, by phase. The first row is the header."""
    frames = sorted(anatomy.compiles, key=lambda frame: -sum(frame.seconds.values()))[:_MAX_TABLE_ROWS]
    phases: list[str] = []
    for frame in frames:
        phases += [phase for phase in frame.seconds if phase not in phases]
    rows = [("function", "line", *phases)]
    for frame in frames:
        times = [show(frame.seconds.get(phase, 0) * 1e6, "us") for phase in phases]
        rows.append((frame.function, str(frame.location), *times))
    return rows


def compile_title(case: CaseResult) -> str:
    """Return the title of the table of compile times, which says if caches were used."""
    if case.measurement and case.measurement.compile_cost and case.measurement.compile_cost.cold:
        return "Compile time"
    return "Compile time (with caches; --cold gives a first compile's)"


def _table_lines(title: str, rows: list[tuple[str, ...]]) -> list[str]:
    """Return a table under its title, or nothing if it has only a header."""
    if len(rows) == 1:
        return []
    return ["", f"  {title}", *plain.table(rows, "    ")]


def _anatomy_lines(case: CaseResult, anatomy: Anatomy) -> Iterator[str]:
    yield f"  {summary(case, anatomy)}"
    if anatomy.shares:
        yield ""
        yield "  Time by module (█ compiled, ░ eager)"
        for line in tree_lines(anatomy.shares):
            yield f"    {line}"
    yield from _table_lines("Time by line", line_rows(anatomy))
    yield from _table_lines(compile_title(case), compile_rows(anatomy))


def _advice_lines(case: CaseResult) -> Iterator[str]:
    """Yield the numbered list of what to fix."""
    if not case.findings:
        return
    yield ""
    yield "  What to fix, in order"
    for number, finding in enumerate(case.findings[:MAX_FINDINGS], 1):
        place = ""
        if finding.location not in (None, case.location):
            place = f"{one_line(finding.location)}: "
        yield f"  {number:3}. {place}{one_line(finding.message)}"
        for note in plain.notes_of(finding):
            yield f"       {note}"
    if len(case.findings) > MAX_FINDINGS:
        yield f"  And {len(case.findings) - MAX_FINDINGS} more, which --json has."


def _case_lines(case: CaseResult) -> Iterator[str]:
    heading = case.id
    if case.skip_reason:
        heading += f": skipped, since {case.skip_reason}"
    yield ""
    yield one_line(heading)
    for error in case.errors:
        yield from plain.error_lines(error)
    if case.measurement and case.measurement.anatomy:
        yield from _anatomy_lines(case, case.measurement.anatomy)
    yield from _advice_lines(case)
    if case.tuning:
        yield from tuning.lines(case.tuning)


def lines(results: Results) -> Iterator[str]:
    """Yield the report for a terminal."""
    for case in results.cases:
        yield from _case_lines(case)
    for error in results.errors:
        yield from plain.error_lines(error, "")


def render(results: Results, extension: str) -> str:
    """Return the report as a page. `extension` is "md" or "html"."""
    return template(f"explanation.{extension}.j2").render(
        results=results,
        max_findings=MAX_FINDINGS,
        summary=summary,
        module_tree=module_tree,
        tree_lines=tree_lines,
        line_rows=line_rows,
        compile_rows=compile_rows,
        compile_title=compile_title,
        tuning=tuning,
    )
