"""Decides whether a server must start once more, so that its time until ready is known with warm caches."""

from compile_gate.checks import compile_cost
from compile_gate.engine.cases.case_config import CaseConfig


def is_needed(case_config: CaseConfig, ready_s: float, *, was_cold: bool) -> bool:
    """Whether a first start that took `ready_s` leaves the warm time in doubt.

    The caches may have been incomplete, so `ready_s` is an upper bound of the warm time. If even that passes the check,
    no second start is needed.
    """
    rule = case_config.rules.compile_cost
    if "compile_cost" not in case_config.measured or rule.time_severity == "off" or case_config.explaining:
        return False
    if was_cold or case_config.refreshing or case_config.pairing == "against":
        return True
    stored = case_config.stored and case_config.stored.compile_cost
    if not stored or stored.ready_s is None:
        return True
    time = compile_cost.warm_ready_time(rule, ready_s, stored.ready_s)
    is_over_budget = time.most is not None and time.now > time.most
    return time.status == "worse" or is_over_budget
