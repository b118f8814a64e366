"""A hook whose target is gone from torch, or that raises, costs only its own checks."""

import logging
import runpy
from contextlib import ExitStack

import pytest
import torch
from renaming import renamed
from support import TESTS

from compile_gate import Workload
from compile_gate.checks.registry import CHECKS, TIMED
from compile_gate.config.checks import Rules
from compile_gate.schema.protocol import Inspect
from compile_gate.system import debug_log
from compile_gate.testing import assert_no_graph_breaks, assert_no_recompiles
from compile_gate.testing.in_process import run_here
from compile_gate.torch_compat import caches, higher_order, hooks
from compile_gate.torch_compat.hook_table import HOOKS
from compile_gate.torch_compat.patches import replace
from compile_gate.worker import machine

UNTIMED = frozenset(CHECKS) - TIMED
# The case below needs none of these, so losing one costs it nothing.
UNUSED_BY_THE_CASE = {
    *(
        "cuda_graphs",
        "graph_recordings",
        "collectives",
        "captured_collectives",
        "fsdp",
        "fake_group",
        "export",
        "aligned_random",
    ),
    *("first_compile", "regions", "peak_memory", "caches_off", "locating", "compile_metrics", "compile_trace"),
    *("frame_compiles", "kernel_compiles", "code_generation", "cache_use", "earlier_compiles"),
    *("remembered_shapes", "compile_pool", "option_names", "cpp_compiler", "warm_up", "bad_fork", "skip_code"),
}


@pytest.fixture(autouse=True)
def no_failures_left():
    hooks.forget_failures()
    yield
    hooks.forget_failures()


def run_case():
    """Run every untimed check on a tiny training step, and return the result."""
    weight = torch.nn.Parameter(torch.ones(4))
    workload = Workload(lambda x: (x * weight).sin(), [(torch.ones(2, 4),)], grad=True)
    return run_here(workload, {"backend": "aot_eager"}, Rules(), UNTIMED)


def statuses(result):
    return {status.check: status.status for status in result.checks}


@pytest.fixture(scope="module")
def intact():
    return statuses(run_case())


def test_every_hook_works_with_this_torch():
    assert machine.inspect(Inspect(device="cpu", toolchain=True)).failed_hooks == {}


@pytest.mark.parametrize("name", [name for name in HOOKS if name != "tensors"])
def test_a_renamed_target_costs_only_the_checks_of_its_hooks(intact, name):
    target = HOOKS[name].targets[0]
    sharing = {other for other, hook in HOOKS.items() if target in hook.targets}
    with renamed(target):
        result = run_case()
        failed_in_the_case = set(filter(hooks.failed, HOOKS))
        assert hooks.try_all().keys() == sharing
    assert failed_in_the_case >= sharing - UNUSED_BY_THE_CASE

    lost = {check for hook in sharing - UNUSED_BY_THE_CASE for check in HOOKS[hook].checks}
    lost = {check for check in lost & UNTIMED if not CHECKS[check].lacking_trait(result.measurement.traits)}
    assert statuses(result) == intact | dict.fromkeys(lost, "not_measured")
    assert [finding for finding in result.findings if finding.severity == "fail"] == []
    for status in result.checks:
        if status.check in lost:
            assert any(f"`{hook}`" in status.reason for hook in sharing) and torch.__version__ in status.reason
            assert all(
                getattr(result.measurement, field) is None
                for field in set(CHECKS[status.check].needed_fields) - {"values"}
            )


def test_without_access_to_tensors_the_error_names_the_hook_and_torch():
    with renamed(HOOKS["tensors"].targets[0]), pytest.raises(hooks.HookError) as raised:
        run_case()
    assert raised.value.hook == "tensors" and torch.__version__ in str(raised.value)


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_lists_every_check_that_needs_a_field_that_it_drops(name):
    needing = {check for check in CHECKS if hooks.fields_of(name).intersection(CHECKS[check].needed_fields)}
    assert needing <= set(HOOKS[name].checks) <= set(CHECKS)


def test_a_hook_that_raises_halfway_is_undone_and_logged(monkeypatch, caplog):
    monkeypatch.setattr(debug_log, "log", logging.getLogger("hooks under test"))
    original = torch.autograd._engine_run_backward

    def patch(changes):
        replace(changes, torch.autograd, "_engine_run_backward", None)
        raise TypeError("another signature")

    with ExitStack() as undo, caplog.at_level(logging.DEBUG, "hooks under test"):
        assert not hooks.install("backward", undo, patch)
        assert torch.autograd._engine_run_backward is original
    assert hooks.reason_of("backward") in caplog.text and "another signature" in hooks.reason_of("backward")


def test_a_listener_that_raises_costs_its_checks_and_not_the_compile(intact, monkeypatch):
    monkeypatch.setattr("compile_gate.torch_compat.dynamo._symbols", lambda *args: 1 / 0)
    assert statuses(run_case()) == intact | {"recompiles": "not_measured"}


@pytest.mark.parametrize(
    ("name", "install", "config", "setting"),
    [
        ("cache_keys", caches.extend_keys, torch._inductor.config, "fx_graph_cache"),
        ("cache_keys", caches.extend_keys, torch._functorch.config, "enable_autograd_cache"),
        ("precompiled_frames", caches.ignore_precompiled_frames, torch._dynamo.config, "caching_precompile"),
    ],
)
def test_a_cache_that_cannot_be_made_safe_is_switched_off(name, install, config, setting):
    with config.patch({setting: True}):
        with renamed(HOOKS[name].targets[0]), ExitStack() as undo:
            install(undo)
            assert not getattr(config, setting)
        assert getattr(config, setting)


def test_values_are_not_measured_if_a_cache_can_be_neither_made_safe_nor_switched_off():
    with renamed(HOOKS["cache_keys"].targets[0]), renamed(HOOKS["caches_off"].targets[0]):
        found = statuses(run_case())
    assert (found["numerics"], found["gradients"], found["graph_breaks"]) == ("not_measured", "not_measured", "judged")


def test_only_the_assertion_that_needs_a_failed_hook_fails():
    with renamed(HOOKS["recompiles"].targets[0]):
        assert_no_graph_breaks(lambda x: x.sin(), [(torch.ones(2),)], backend="eager")
        with pytest.raises(AssertionError, match="the hook `recompiles`"):
            assert_no_recompiles(lambda x: x.sin(), [(torch.ones(2),)], backend="eager")


def test_doctor_names_a_failed_hook_that_no_check_depends_on():
    with renamed(HOOKS["autotuning"].targets[0]):
        assert machine.inspect(Inspect(device="cpu", toolchain=True)).failed_hooks.keys() == {"autotuning"}


def test_dispatch_modes_can_be_defined_without_their_base_class():
    with renamed("torch.utils._python_dispatch:TorchDispatchMode"):
        assert runpy.run_path(higher_order.__file__)["HigherOrderMode"].__bases__ == (object,)


SCRIPT = """
import contextlib, importlib.machinery, renaming

load = importlib.machinery.SourceFileLoader.exec_module

def load_and_rename(loader, module):
    load(loader, module)
    for target in {targets!r}:
        if target.startswith(module.__name__ + ":"):
            renaming.hide(contextlib.ExitStack(), target)

importlib.machinery.SourceFileLoader.exec_module = load_and_rename
import torch
print("sum", float(torch.compile(lambda x: x.sin().sum(), backend="eager")(torch.ones(2))))
"""


@pytest.mark.slow
def test_in_a_command_renamed_targets_cost_only_the_checks_of_their_hooks(project):
    targets = [HOOKS[name].targets[0] for name in ("force_eager", "recompiles", "precompiled_frames")]
    project.copy(TESTS / "renaming.py")
    project.write("run.py", SCRIPT.format(targets=targets))
    project.write(
        "compile-gate.toml", "[[commands]]\nname = 'run'\nrun = ['python', 'run.py']\nvalues = {sum = 'sum (.+)'}"
    )
    run = project.gate("refresh")
    found = {status["check"]: status["status"] for status in run.case("run")["checks"]}
    lost = {check for check, status in found.items() if status == "not_measured"}
    assert lost == {"numerics", "outputs", "recompiles"}, run.output
    assert found["graph_breaks"] == found["fallback"] == found["compile_cost"] == "judged"
    assert {missing["hook"] for missing in run.measured("run")["missing"]} == {"force_eager", "recompiles"}
