"""Finds rules that name a metric or a stage that none of their cases has, and so would silently gate nothing."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from compile_gate.config.checks import Rules
from compile_gate.config.settings import Config
from compile_gate.schema.measurement import About, BaselineData
from compile_gate.text.wording import suggest


@dataclass(frozen=True)
class Declared:
    """The metric and stage names of one case, each under the check whose rule can refer to them."""

    custom: frozenset[str]
    latency: frozenset[str]

    @classmethod
    def of(cls, about: About | None, baseline: BaselineData | None) -> "Declared | None":
        """Return the names from this run and from the baseline, or None if they are not known.

        The baseline's names count too, since a name that has just vanished gets a finding of its own.
        """
        if about is None and (baseline is None or baseline.custom is None or baseline.timing is None):
            return None
        about = about or About()
        metrics, stages = set(about.metrics), set(about.stages)
        if baseline:
            metrics |= (baseline.custom or {}).keys()
        if baseline and baseline.timing:
            stages |= baseline.timing.subject.stages_us.keys()
        return cls(frozenset(metrics), frozenset(stages))


def _unknown_names(place: str, rules: Rules, cases: list[Declared | None], checks: Set[str]) -> Iterator[str]:
    """Yield a message for each metric or stage in `rules` that none of `cases` has. `place` is the config's table."""
    if not cases or None in cases:  # a case that was not measured here may have the name
        return
    for check, key, noun, names in (
        ("custom", "metrics", "metric", rules.custom.metrics),
        ("latency", "max_stage", "stage", rules.latency.max_stage),
    ):
        if check not in checks:
            continue
        known: set[str] = set()
        for case in cases:
            known |= getattr(case, check)
        for name in names:
            if name not in known:
                problem = f"none of its cases has such a {noun}. Correct or remove it."
                yield f"{place}.{check}.{key}.{name}: {problem}{suggest(name, sorted(known))}"


def unbound_rules(
    config: Config, runner: str, declared: Mapping[str, Declared | None], checks: Set[str]
) -> Iterator[str]:
    """Yield the message of a usage error for each rule that names an unknown metric or stage.

    `declared` has an entry for every case of the project.
    """
    yield from _unknown_names("rules", config.rules, list(declared.values()), checks)
    for number, override in enumerate(config.overrides):
        cases = [declared[case_id] for case_id in override.cases_among(list(declared), runner)]
        yield from _unknown_names(f"overrides[{number}]", override, cases, checks)
