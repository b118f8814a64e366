"""The kinds of finding. They are stable public data: docs/findings.md lists them, and none is ever renamed."""

from typing import Literal

FindingKind = Literal[
    # Any check with figures or events.
    "regressed", "over_budget", "new_event", "fixed_events", "not_measured", "no_longer_judged", "not_in_baseline",
    # Values.
    "wrong_value", "nonfinite", "masked", "verify_failed", "wrong_when_aligned", "frozen_randomness",
    "merged_randomness", "wrong_distribution", "wrong_slope", "lost_side_effect", "aliased", "other_strides",
    "other_requires_grad", "new_distance", "known_distance", "ill_conditioned", "outputs_changed", "other_start",
    # Calls that nobody declared.
    "wrong_variation", "known_variation", "fixed_variation", "checkpoint_keys", "nondeterministic",
    # Compiling.
    "compiled_raises", "export_failed", "recompile_limit", "suppressed_error", "nothing_compiled", "mostly_eager",
    "break_more_often", "breaks_by_design", "size_specialised", "no_longer_dynamic", "never_settles", "unrepeatable",
    "runtime_fallback", "no_replays", "ranks_compile_apart", "ranks_communicate_apart",
    # Costs.
    "uncacheable", "wider_dtype", "leak", "other_python", "inconclusive", "base_drifted", "other_host",
    "other_hardware", "disturbed", "slower_than_eager", "stage_gone", "metric_gone", "metric_direction_changed",
    # Baselines, the base revision and the run.
    "no_baseline", "baseline_outdated", "definition_changed", "environment_changed", "renamed", "device_excluded",
    "orphaned_baselines", "simulated_ranks", "shared_device", "base_lacks_case", "base_failed", "base_untrusted",
    "baseline_edited", "packages_changed", "dependencies_changed", "unmatched_pattern",
    # The regions of a command.
    "region_gone", "region_replaced", "new_region", "not_replayed", "regions_left_out", "other_shapes",
    # Servers and pytest runs.
    "late_compile", "known_late_compile", "new_tests",
    # The checks of plugins.
    "plugin_problem",
    # The advice of `explain`.
    "costly_event", "uncompiled_time", "mode_advice",
    # A finding from a file of schema version 1, which has no kinds.
    "unknown",
]  # fmt: skip
