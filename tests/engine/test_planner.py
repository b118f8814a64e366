"""Every path through the planner, in this process, against a scripted executor."""

import dataclasses

import pytest
from made import GPU, comparison, kinds, measurement, rules
from simulation import SPEC, Process

from compile_gate.checks.registry import CHECKS, TIMED
from compile_gate.engine.cases import planner, steps
from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.cases.case_config import Capacity, CaseConfig, of_base
from compile_gate.errors import UsageError
from compile_gate.schema import protocol
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.measurement import Kernels, Missing
from compile_gate.schema.results import RIGHT, Failure
from compile_gate.schema.sources import Share, Source
from compile_gate.schema.values import AgainstReference, Difference, Distance, Place, WrongElements
from compile_gate.schema.variants import ALIGNED, COMPILED, EAGER, PERTURBED, REFERENCE
from compile_gate.schema.variations import WrongVariation

pytestmark = pytest.mark.unit

ROUNDED = WrongElements(
    dtype="float32", total=4096, wrong=9, largest_error=1e-3, worst_index=(3,), worst_compiled="1", worst_eager="1.001"
)
NEAR = Distance(rms=1e-3, relative_rms=1e-3, relative_max=2e-3)
FAR = Distance(rms=0.1, relative_rms=0.1, relative_max=0.2)
SHARES = (Share(source=Source(module="h.0 (Block)"), time=1.0),)


def failure(variant, kind):
    message = f"a planted {kind}"
    worker_failure = protocol.WorkerFailure(kind=kind, message=message)
    return steps.Failed(
        variant=variant, worker_failure=worker_failure, failure=Failure(phase=variant.label, message=message)
    )


@dataclasses.dataclass
class Script:
    """Answers each step, and keeps a log. `fails` gives the failure of a step, if it is to fail."""

    fails: object = lambda step, need: None
    random: bool = False
    compiled_error: Distance | None = None
    subject_us: float = 1000.0
    base_ratio: float = 1.0
    has_base: bool = True
    seconds: float = 1.0
    footprint: int = 1
    stateless: bool = False
    half_precision: bool = False
    uncached: bool = False
    digests: tuple = ("values", "graphs")
    suspects: tuple = ()
    is_wrong: object = lambda step: False

    def __post_init__(self):
        self.steps, self.live, self.need = [], 0, None

    def compared(self, request):
        if self.compiled_error is None:
            return comparison(draws=16 * self.random)
        against = AgainstReference(
            elements=4096, reference_rms=1, eager_rms=1, compiled=self.compiled_error, eager=NEAR
        )
        elements = dataclasses.replace(
            ROUNDED, wrong_at_coarsest_dtype=9, reference=against if request.reference else None
        )
        place = Place(check="numerics", path="output", call=0)
        return comparison(
            Difference(place=place, kind="elements", elements=elements),
            reference_dtype="float64" if request.reference else "",
        )

    def outcome(self, step):
        match step:
            case steps.FindBaseStep():
                return self.has_base
            case steps.AwaitStep():
                traits = {"repeats": self.stateless, "stateless": self.stateless, "half_precision": self.half_precision}
                built = protocol.Built(random=self.random, footprint_bytes=self.footprint, **traits)
                built = dataclasses.replace(built, uncached=self.uncached)
                return {
                    build: dataclasses.replace(built, digest=self.digests[build.variant.compiled])
                    for build in step.builds
                }
            case steps.CompareStep():
                return self.compared(step.request)
            case steps.TimeStep():
                return Process(self.subject_us, 2 * self.subject_us, self.base_ratio).sample(step)
            case steps.RunProbesStep():
                return dict.fromkeys(step.builds, measurement(timing=None, values=None))
            case steps.AttributeCostStep():
                return SHARES
            case steps.DescribeStep():
                return dict.fromkeys(step.builds, protocol.BuildDescription())
            case steps.TryVariationsStep():
                return steps.Screening(ran_compiled=4, suspects=self.suspects)
            case steps.ConfirmVariationStep() if self.is_wrong(step):
                return WrongVariation(variation=step.variation, error="planted")

    def execute(self, step):
        assert len(self.steps) < 500, "the plan does not end"
        assert self.live or isinstance(step, (steps.StartStep, steps.FindBaseStep, steps.ConfirmVariationStep))
        if isinstance(step, steps.StartStep):
            self.live, self.need = self.live + len(step.requests), step.need or self.need
        self.live *= not isinstance(step, steps.StopStep)
        self.steps.append(step)
        return self.fails(step, self.need) or self.outcome(step), self.seconds

    def run(self, text="", spec=SPEC, **fields):
        defaults = {
            "checks": frozenset(CHECKS),
            "stored": facts_of(measurement()),
            "capacity": Capacity(builds=16, share_bytes=16, device_bytes=32),
            "footprint_bytes": self.footprint,
        }
        case_config = CaseConfig(spec=spec, runner="gpu", environment=GPU, rules=rules(text), **defaults | fields)
        self.plan = planner.CasePlan(case_config, self.execute)
        result = self.plan.result()
        assert not self.live
        return result

    @property
    def names(self):
        """The steps, without those for variations, which `test_variation_steps.py` covers."""
        hidden = (steps.AwaitStep, steps.DescribeStep, steps.TryVariationsStep)
        return " ".join(type(step).__name__.removesuffix("Step") for step in self.steps if not isinstance(step, hidden))

    @property
    def starts(self):
        return [
            [request.build.variant for request in step.requests]
            for step in self.steps
            if isinstance(step, steps.StartStep)
        ]


def when_starting(variant, kind, condition=lambda need: True):
    def fails(step, need):
        awaited = isinstance(step, steps.AwaitStep) and variant in [build.variant for build in step.builds]
        return failure(variant, kind) if awaited and condition(need) else None

    return fails


def messages(result):
    return " ".join(each.message for each in (*result.findings, *result.errors))


def test_an_unchanged_case_is_built_once_and_counted_after_it_is_timed():
    script = Script()
    assert script.run().verdict == "pass"
    assert (script.names, script.starts) == ("Start Compare Time RunProbes Stop", [[EAGER, COMPILED]])


@pytest.mark.parametrize(
    ("checks", "names"),
    [
        (RIGHT, "Start Compare RunProbes Stop"),
        (TIMED, "Start Time RunProbes Stop"),
        ({"flops"}, "Start RunProbes Stop"),
    ],
)
def test_the_work_of_checks_that_are_left_out_is_left_out(checks, names):
    script = Script()
    result = script.run(checks=frozenset(checks))
    assert script.names == names
    assert {each.check for each in result.checks if each.status != "left_out"} == checks


def test_each_build_reads_only_its_own_figures():
    script = Script()
    script.run(checks=frozenset({"flops", "graph_breaks"}))
    eager, compiled = ({reading.field for reading in request.readings} for request in script.steps[0].requests)
    assert (eager, compiled) == ({"flops"}, {"graph_breaks"})


@pytest.mark.parametrize("timed", [False, True])
def test_the_cost_is_divided_among_lines_once_a_figure_has_moved(timed):
    script, checks = Script(), frozenset({"kernels", *(TIMED if timed else ())})
    result = script.run(checks=checks, stored=facts_of(measurement(kernels=Kernels(per_call=5, families={"gemm": 5}))))
    assert [step.quietly for step in script.steps if isinstance(step, steps.AttributeCostStep)] == [timed]
    assert result.measurement.shares == SHARES


@pytest.mark.parametrize(
    ("fields", "at_once"),
    [({}, False), ({"refreshing": True}, True), ({"stored": None}, True), ({"pairing": "against"}, True)],
)
def test_shares_are_read_with_the_other_figures_only_where_they_are_sure_to_be_needed(fields, at_once):
    script = Script()
    script.run(**fields)
    first = next(step for step in script.steps if isinstance(step, steps.StartStep))
    assert any(each.field == "shares" for request in first.requests for each in request.readings) == at_once
    assert "AttributeCost" not in script.names


def test_a_slowdown_fails_also_if_its_cost_cannot_be_divided():
    script = Script(
        lambda step, need: isinstance(step, steps.AttributeCostStep) and failure(COMPILED, "raised"), subject_us=5000
    )
    result = script.run()
    assert script.names.count("AttributeCost") == 1 and result.verdict == "fail" and not result.errors


def test_an_eager_only_case_has_one_build():
    script = Script(random=True)
    script.run(spec=dataclasses.replace(SPEC, eager_only=True))
    assert script.starts == [[EAGER]] and "SampleRandom" not in script.names


@pytest.mark.parametrize(("error", "verdict"), [(NEAR, "pass"), (FAR, "fail")])
def test_a_mismatch_goes_to_the_reference(error, verdict):
    script = Script(compiled_error=error)
    assert script.run().verdict == verdict
    assert script.starts == [[EAGER, COMPILED], [REFERENCE], *([[PERTURBED]] if verdict == "fail" else [])]


def test_a_tolerance_that_the_user_set_needs_no_reference():
    script = Script(compiled_error=NEAR)
    assert script.run("numerics = { atol = 1e-5 }").verdict == "fail"
    assert script.starts == [[EAGER, COMPILED]]


def test_a_reference_that_cannot_run_leaves_the_mismatch_and_says_why():
    script = Script(when_starting(REFERENCE, "raised"), compiled_error=NEAR)
    result = script.run()
    assert result.verdict == "fail" and "reference: a planted raised" in messages(result) and not result.errors


def test_a_reference_that_runs_out_of_memory_is_tried_alone():
    script = Script(when_starting(REFERENCE, "resources", lambda need: not need.alone), compiled_error=NEAR)
    assert script.run().verdict == "pass"
    assert script.starts == [[EAGER, COMPILED], [REFERENCE], [REFERENCE]]


def test_a_random_case_is_sampled_before_it_is_compared_and_gets_an_aligned_build():
    script = Script(random=True)
    assert script.run().verdict == "pass"
    assert script.names == "Start Start SampleRandom SampleRandom Compare Time RunProbes Stop" and script.starts[1] == [
        ALIGNED
    ]


@pytest.mark.parametrize(
    ("digests", "builds_it"),
    [(("values", "graphs"), False), (("other", "graphs"), True), (("values", "other"), True), (("values", ""), True)],
)
def test_an_aligned_build_that_agreed_is_made_again_only_for_other_values_or_graphs(digests, builds_it):
    first = Script(random=True)
    first.run()
    second = Script(random=True, digests=digests)
    assert second.run(aligned_agreed_in=first.plan.state.random_digests).verdict == "pass"
    assert ([ALIGNED] in second.starts) == builds_it


def test_a_case_whose_workers_are_killed_for_memory_during_a_second_opinion_starts_over():
    script = Script(random=True, fails=when_starting(ALIGNED, "resources", lambda need: not need.alone))
    assert script.run().verdict == "pass"
    assert script.starts == [[EAGER, COMPILED], [ALIGNED], [EAGER], [COMPILED], [ALIGNED]]


def test_a_graph_that_cannot_be_cached_gets_its_baseline_from_rounds_in_one_process():
    script = Script(uncached=True)
    assert script.run(stored=None, refreshing=True).measurement.timing.processes == 1
    assert script.starts == [[EAGER, COMPILED]]
    assert [step.rounds for step in script.steps if isinstance(step, steps.TimeStep)] == [5]


def test_a_slowdown_of_a_graph_that_cannot_be_cached_is_still_confirmed_in_fresh_processes():
    result = Script(uncached=True, subject_us=6000).run()
    assert result.verdict == "fail" and result.measurement.timing.processes > 1


def test_the_aligned_build_of_a_large_case_comes_after_the_others():
    script = Script(random=True, footprint=8)
    assert (
        script.run().verdict == "pass"
        and script.names == "Start SampleRandom SampleRandom Compare Time RunProbes Stop Start Compare Stop"
    )


def test_a_reference_that_never_fits_is_an_error_and_is_not_dropped():
    result = Script(when_starting(REFERENCE, "resources"), compiled_error=NEAR).run()
    assert result.verdict == "error" and not result.findings


@pytest.mark.parametrize(
    ("half_precision", "names"),
    [
        (True, "Start BorrowReference Compare Time RunProbes Stop"),
        (False, "Start Compare BorrowReference Compare Time RunProbes Stop"),
    ],
)
def test_a_stateless_eager_build_records_the_reference_itself(half_precision, names):
    script = Script(compiled_error=NEAR, stateless=True, half_precision=half_precision)
    assert script.run().verdict == "pass" and script.names == names


def test_a_borrowed_reference_never_convicts_by_itself():
    script = Script(compiled_error=FAR, stateless=True)
    assert script.run().verdict == "fail" and script.starts == [[EAGER, COMPILED], [REFERENCE], [PERTURBED]]


def test_a_reference_that_cannot_be_borrowed_is_built():
    def fails(step, need):
        return isinstance(step, steps.BorrowReferenceStep) and failure(EAGER, "resources")

    script = Script(fails, compiled_error=NEAR, stateless=True)
    assert script.run().verdict == "pass" and script.starts == [[EAGER, COMPILED], [REFERENCE]]


@pytest.mark.parametrize(
    ("expected", "footprint", "names", "needs"),
    [
        pytest.param(None, 10, "Start Compare Time RunProbes Stop", [None], id="new"),
        pytest.param(
            20, 20, "Start Time RunProbes Stop Start Compare Time RunProbes Stop", [20, 20], id="known to be large"
        ),
        pytest.param(
            20, 10, "Start Time RunProbes Stop Start Compare Time RunProbes Stop", [20, 10], id="it has shrunk"
        ),
    ],
)
def test_builds_ask_for_the_memory_they_need_and_take_turns_if_both_do_not_fit(expected, footprint, names, needs):
    script = Script(footprint=footprint)
    assert script.run(footprint_bytes=expected).verdict == "pass" and script.names == names
    assert [step.need.size_bytes for step in script.steps if isinstance(step, steps.StartStep)] == needs


def test_the_result_says_where_the_time_went():
    seconds = Script().run().seconds
    assert seconds == {"building": 3, "comparing": 1, "timing": 1, "counting": 1, "variations": 2, "stopping": 1}


def test_an_aligned_build_that_fails_only_warns():
    result = Script(when_starting(ALIGNED, "raised"), random=True).run()
    assert result.verdict == "warn" and "not_measured" in kinds(result)


def test_out_of_memory_is_tried_again_one_build_at_a_time():
    script = Script(when_starting(COMPILED, "resources", lambda need: not need.alone))
    result = script.run()
    assert result.verdict == "pass" and result.measurement.timing.eager
    assert script.starts == [[EAGER, COMPILED], [EAGER], [COMPILED]]


def test_out_of_memory_even_alone_is_an_error():
    script = Script(when_starting(EAGER, "resources"))
    result = script.run()
    assert result.verdict == "error" and script.starts == [[EAGER, COMPILED], [EAGER]]
    assert {each.status for each in result.checks} == {"not_measured"}


def test_an_exclusive_case_never_has_two_builds_and_alternates_their_order():
    script = Script()
    result = script.run("latency = { processes = 3 }", dataclasses.replace(SPEC, exclusive=True), refreshing=True)
    assert script.starts == [[EAGER], [COMPILED], [COMPILED], [EAGER], [EAGER], [COMPILED]]
    assert result.measurement.timing.processes == 3


@pytest.mark.parametrize(
    ("variant", "kind", "verdict"),
    [(EAGER, "raised", "error"), (COMPILED, "raised", "fail"), (COMPILED, "error", "error"), (EAGER, "skip", "error")],
)
def test_a_build_that_fails_ends_the_case(variant, kind, verdict):
    script = Script(when_starting(variant, kind))
    assert script.run().verdict == verdict and script.names == "Start Stop"


def test_a_case_without_a_baseline_may_skip_itself():
    assert Script(when_starting(EAGER, "skip")).run(stored=None).verdict == "skip"


def test_a_wrong_declaration_ends_the_run():
    with pytest.raises(UsageError, match="a planted declaration"):
        Script(when_starting(EAGER, "declaration")).run()


@pytest.mark.parametrize(("kind", "lost"), [(steps.CompareStep, RIGHT), (steps.TimeStep, TIMED)])
def test_a_fault_of_the_gate_costs_only_the_checks_of_its_step(kind, lost):
    result = Script(lambda step, need: failure(COMPILED, "gate") if isinstance(step, kind) else None).run()
    assert {each.check for each in result.checks if each.status == "not_measured"} == lost
    assert {error.check for error in result.errors} == lost and result.measurement.kernels


def test_a_probe_that_failed_the_self_test_is_not_run():
    script = Script()
    result = script.run(blind=(Missing(check="flops", reason="it is blind", blind=True),))
    assert "flops" not in [reading.field for request in script.steps[0].requests for reading in request.readings]
    assert [error.check for error in result.errors] == ["flops"]


def test_a_new_case_gets_all_the_processes_of_a_baseline_as_memory_allows():
    script = Script(footprint=4)
    result = script.run(stored=None)
    assert result.new and result.measurement.timing.processes == 5
    assert list(map(len, script.starts)) == [2, 4, 4]


def test_a_slowdown_is_confirmed_in_fresh_processes():
    result = Script(subject_us=5000).run()
    assert result.verdict == "fail" and result.measurement.timing.processes == 5


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_spent_time_budget_ends_the_sampling_with_whole_samples(exclusive):
    script = Script(subject_us=5000, seconds=110, footprint=8)
    result = script.run(spec=dataclasses.replace(SPEC, exclusive=exclusive))
    timing = result.measurement.timing
    assert (timing.processes, len(timing.eager.typical_us)) == (2, 2)
    assert Script(subject_us=5000, footprint=8).run().measurement.timing.processes == 5


def test_a_cold_first_pair_does_not_spend_the_time_budget():
    class ColdBase(Script):
        def execute(self, step):
            outcome, seconds = super().execute(step)
            is_cold = (
                isinstance(step, steps.AwaitStep) and steps.Build(variant=of_base(COMPILED), sample=1) in step.builds
            )
            return outcome, 900 if is_cold else seconds

    result = ColdBase(subject_us=10000, base_ratio=10).run(pairing="base")
    assert result.verdict == "fail" and len(result.measurement.timing.base_ratios) == 5


def test_on_a_gpu_the_base_compiles_after_the_change_whose_tuning_it_takes():
    script = Script()
    script.run(pairing="against", stored=None)
    waits = {request.build.variant: request.after.variant for request in script.steps[1].requests if request.after}
    assert waits == {of_base(COMPILED): COMPILED}


def test_the_reference_of_a_random_case_in_half_precision_is_made_while_the_subject_compiles():
    script = Script(random=True, half_precision=True)
    assert script.run().verdict == "pass" and script.starts == [[EAGER, COMPILED], [ALIGNED, REFERENCE]]
    assert script.names == "Start Start SampleRandom SampleRandom Compare Time RunProbes Stop"


@pytest.mark.parametrize(("ratio", "verdict", "kind"), [(1.0, "warn", "base_drifted"), (2.0, "fail", "regressed")])
def test_the_base_is_brought_in_only_for_a_suspicion(ratio, verdict, kind):
    quiet, slow = Script(), Script(subject_us=5000, base_ratio=ratio)
    assert quiet.run(pairing="base").verdict == "pass" and "FindBase" not in quiet.names
    result = slow.run(pairing="base")
    assert result.verdict == verdict and kind in kinds(result)
    assert slow.starts[1] == [EAGER, COMPILED, of_base(COMPILED)]


def test_against_measures_both_revisions_together():
    script = Script()
    result = script.run(pairing="against", stored=None)
    assert script.starts == [[EAGER, COMPILED, of_base(EAGER), of_base(COMPILED)]]
    assert result.verdict == "pass" and result.measurement.timing.base_ratios == (1.0,)


@pytest.mark.parametrize("pairing", ["against", "base"])
def test_a_base_that_lacks_the_case_leaves_the_stored_baseline(pairing):
    result = Script(has_base=False, subject_us=5000).run(pairing=pairing)
    assert result.verdict == "fail" and result.measurement.timing.base is None


@pytest.mark.parametrize("pairing", ["against", "base"])
@pytest.mark.parametrize(
    "fails",
    [when_starting(of_base(COMPILED), "raised"), lambda step, need: isinstance(step, steps.FindBaseStep) and failure(of_base(EAGER), "error")],
    ids=["its build raises", "its suite cannot be imported"],
)  # fmt: skip
def test_a_base_that_cannot_run_is_said_and_the_stored_baseline_is_used(pairing, fails):
    result = Script(fails, subject_us=5000).run(pairing=pairing)
    assert result.verdict == "fail" and not result.errors and result.measurement.timing.base is None
    assert "base_failed" in kinds(result)


class Rank:
    """A worker that compiles for some passes, and whose passes take a time of its own."""

    def __init__(self, unsettled_passes, pass_us):
        self.unsettled_passes, self.pass_us, self.requests = unsettled_passes, pass_us, []

    def ask(self, request, reply, timeout_s, phase=""):
        self.requests.append(request)
        if isinstance(request, protocol.RunPass):
            return protocol.PassReport(settled=request.index >= self.unsettled_passes, seconds=self.pass_us / 1e6)
        if isinstance(request, protocol.TimeBlock):
            return protocol.Block(calls_us=((self.pass_us,) * request.passes,), wall_us=self.pass_us)
        return protocol.Built(footprint_bytes=10) if isinstance(request, protocol.Finish) else None


def test_the_workers_of_a_build_make_the_same_passes():
    quick, slow = Rank(1, 100.0), Rank(5, 1000.0)
    group = BuildGroup([quick, slow], 1)
    built = group.start(protocol.Prepare(case_id="s/f", variant=COMPILED, device="cpu", folder=""))
    group.draw()
    blocks = [group.time_block(0.01) for _ in range(2)]
    assert quick.requests == slow.requests and built.footprint_bytes == 20
    assert sum(isinstance(request, protocol.RunPass) for request in quick.requests) == 6
    assert blocks[1].calls_us == ((1000.0,) * 10,)
