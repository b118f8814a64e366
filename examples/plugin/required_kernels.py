"""A plugin for compile-gate, whose check fails unless named kernels and fusions run.

Install this folder with pip, and say which kernels a case needs:

    plugins = ["required_kernels"]

    [[overrides]]
    cases = "models/decoder"
    plugins.required_kernels.options.patterns = ["*flash*", "*fused*silu*"]
"""

import difflib
from fnmatch import fnmatchcase

from compile_gate import Metric
from compile_gate.plugins import CheckedBuild, CheckResult, Problem


def required_kernels(build: CheckedBuild) -> CheckResult | None:
    """Report each pattern that matches no kernel. The number of matches is gated too, so that no layer loses one."""
    patterns = build.options.get("patterns")
    if patterns is None:
        return None
    if not isinstance(patterns, list):
        raise TypeError('patterns is a list, such as ["*flash*"]')
    kernels = build.kernels()
    metrics = {}
    problems = []
    for pattern in patterns:
        runs = sum(count for name, count in kernels.items() if fnmatchcase(name, pattern))
        metrics[pattern] = Metric(runs, better="higher")
        if not runs:
            nearest = difflib.get_close_matches(pattern, kernels, cutoff=0)
            hint = f"The nearest names are {', '.join(f'`{name}`' for name in nearest)}." if nearest else ""
            problems.append(Problem(f"No kernel matches `{pattern}`.", fix=hint))
    return CheckResult(metrics, problems)


CHECKS = {"required_kernels": required_kernels}
