"""Where a call's cost lies: what grew in a `check`, and what `explain` says to fix first."""

import dataclasses
import json
from html.parser import HTMLParser

import pytest
from made import CPU, GPU, case, judge, measurement, scaled, timing
from support import UNTIMED, Project

from compile_gate.report import explanation
from compile_gate.schema.baselines import Baseline, dump_baseline
from compile_gate.schema.sources import Share, Source
from compile_gate.torch_compat import kernel_sources
from compile_gate.verdict import growth
from compile_gate.verdict.accept import accepted
from compile_gate.worker.probes.anatomy import host_scale
from compile_gate.worker.probes.shares import Cost


def layers(*times, first_line=1):
    return tuple(
        Share(
            source=Source(module=f"h.{n} (Block)", file="m.py", line=first_line + n, code="y = f(x)"),
            time=time / sum(times),
        )
        for n, time in enumerate(times)
    )


def grown(now, before, factor, environment=GPU):
    stored = accepted(case(now=measurement(environment=environment, shares=before)), None)
    now = measurement(environment=environment, shares=now, timing=timing(scaled(factor)))
    return growth.where(now, stored, judge(now, stored).figures)


def test_the_module_whose_share_grew_is_named_although_the_baseline_did_not_hold_it():
    (found,) = grown(layers(*[9] * 8, 30, first_line=50), layers(*[9] * 8, 1), 1.4)
    assert (found.source.module, found.source.line, found.at_most) == ("h.8 (Block)", 58, True)


@pytest.mark.parametrize(
    ("environment", "share", "named"), [(GPU, 13, True), (GPU, 11, False), (CPU, 13, False), (CPU, 15, True)]
)
def test_a_share_of_time_must_grow_by_more_than_it_varies_on_that_device(environment, share, named):
    assert bool(grown(layers(share, 100 - share), layers(10, 90), 3, environment)) == named


@pytest.mark.parametrize(("code", "named"), [("y = y.sort().values", [("h.8 (Block)", 0, False)]), ("y = f(x)", [])])
def test_a_small_share_is_named_only_if_its_line_is_new(code, named):
    """A line that the baseline knows may have had as much before, in a module that was too small to be kept."""
    before = layers(*[9] * 8)
    stored = accepted(case(now=measurement(shares=before, share_lines=growth.line_hashes(before))), None)
    *others, last = layers(*[9] * 8, 6)
    shares = (*others, dataclasses.replace(last, source=dataclasses.replace(last.source, code=code)))
    now = measurement(shares=shares, timing=timing(scaled(1.4)))
    found = growth.where(now, stored, judge(now, stored).figures)
    assert [(each.source.module, each.before, each.at_most) for each in found] == named


@pytest.mark.parametrize(("backward", "named"), [(7, []), (30, [("h.0 (Block)", True)])])
def test_a_line_whose_backward_was_too_small_to_be_stored_is_named_only_if_it_grew(backward, named):
    def step(backward):
        *forwards, last = layers(12, *[9] * 7, backward)
        return (*forwards, dataclasses.replace(last, source=forwards[0].source))

    assert [(each.source.module, each.at_most) for each in grown(step(backward), step(7), 1.4)] == named


def test_nothing_is_named_if_all_slowed_alike_or_nothing_did():
    assert not grown(layers(1, 2, 3), layers(1, 2, 3), 2) and not grown(layers(5, 2, 3), layers(1, 2, 3), 1)


def test_shares_do_not_make_a_baseline_change_and_hold_no_line_numbers():
    stored = accepted(case(now=measurement(shares=layers(1, 2, 3), share_lines="0a0a")), None)
    moved = measurement(shares=layers(2, 2, 3, first_line=9), share_lines="0b0b")
    assert accepted(case(now=moved, before=stored), stored) == stored
    assert '"line"' not in dump_baseline(Baseline(**vars(stored), id="s/f", runner="r"))


def test_the_picture_adds_each_module_to_those_around_it():
    compiled = Share(source=Source(module="h.0.mlp (MLP)"), time=0.5, compiled=True)
    whole = explanation.module_tree([compiled, Share(source=Source(module="h.1 (Block)"), time=0.5)])
    assert (whole.compiled, whole.eager) == (0.5, 0.5)
    assert {name: part.compiled for name, part in whole.children["h"].children.items()} == {"0.mlp": 0.5, "1": 0}


def test_a_kernel_has_the_nodes_of_a_buffer_that_it_overwrites_in_place(tmp_path):
    lines = ["buf0 = empty_strided_cpu()", "mm(x, out=buf0)", "buf1 = buf0; del buf0  # reuse"]
    lines += ["buf2 = buf1; del buf1  # reuse", "fused(buf2)"]
    (tmp_path / "code.py").write_text("\n".join(lines))
    found = kernel_sources.by_line(str(tmp_path / "code.py"), {"buf0": ("mm",), "buf1": ("sin",), "buf2": ("gelu",)})
    assert (found[2], found[5]) == (("mm",), ("gelu", "sin"))


@pytest.mark.parametrize(
    ("pass_us", "expected"),
    [(5400, 0.02), (15_000, 0.5), (90_000, 1), (4000, 0)],
    ids=["bound by the GPU", "bound by launches", "disturbed", "faster than its kernels"],
)
def test_what_the_profiler_adds_to_the_hosts_time_is_taken_out(pass_us, expected):
    product, launches = Cost(host_us=100, device_us=5000), [Cost(host_us=200, device_us=1)] * 100
    assert host_scale([product, *launches], pass_us) == pytest.approx(expected, abs=0.001)


GROWING = """
import os
class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra, self.weight = extra, nn.Parameter(torch.randn(128, 128))

    def forward(self, x):
        x = x @ self.weight
        if self.extra:
            x = torch.cat([x] * 8, 1).sort(-1).values[:, :128]  # extra
        return x

@case(params={"grad": [False, True]})
def f(ctx, grad):
    model = nn.Sequential(*(Block(n == 1 and "AFTER" in os.environ) for n in range(3))).to(ctx.device)
    return Workload(model, [(torch.randn(64, 128, device=ctx.device),)], grad=grad)
"""


@pytest.mark.slow
def test_a_rise_in_kernels_and_memory_is_placed_in_generated_code_also_from_a_warm_cache(tmp_path, device):
    project = Project(tmp_path / "project", device)
    project.suite(GROWING)
    project.gate("refresh", "--only", "kernels,memory")
    for lines_above in (0, 7):
        project.suite("\n# moved" * lines_above + GROWING)
        run = project.gate("check", "--only", "kernels,memory", AFTER="1")
        for grad in (False, True):
            first = {each["figure"]: each["source"] for each in reversed(run.case(f"f[grad={grad}]")["growth"])}
            places = {figure: (source["module"], source["line"]) for figure, source in first.items()}
            expected = ("1 (Block)", project.line_of("gate_s.py", "# extra")["line"])
            assert places == {"kernels": expected, "memory": expected}, run.output
    assert all(json.loads(data)["share_lines"] for data in project.baselines().values())
    assert "Memory allocated in `1 (Block)` at `gate_s.py:" in run.output


BREAKS = """
import time
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module("<script>a</script>", nn.Linear(8, 8))

    def forward(self, x):
        x = next(self.children())(x)
        print(end="")  # cheap
        x = x.sin()
        time.sleep(0.2)  # costly <img src=x> | @team
        return x.cos()

@case(backend="aot_eager")
def f(ctx):
    return Workload(Model().to(ctx.device), [(torch.ones(rows, 8, device=ctx.device),) for rows in (2, 3)])

@case(backend="aot_eager")
def raises(ctx):
    raise ValueError("planted")
"""


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("explain") / "project")
    project.suite(BREAKS)
    files = ("--json", "e.json", "--markdown", "e.md", "--html", "e.html")
    return project, project.gate("explain", "-k", "s/f", "--device", "cpu", *UNTIMED, *files)


def test_it_needs_no_baseline_and_ranks_breaks_by_what_they_leave_eager(explained):
    project, run = explained
    (found,) = json.loads((project.root / "e.json").read_text())["cases"]
    costly, cheap, recompile = found["findings"][:3]
    assert run.code == 0 and not project.baselines(), run.output
    assert [costly["location"], cheap["location"]] == [project.line_of("gate_s.py", m) for m in ("# costly", "# cheap")]
    assert "Printing" in cheap["message"] and cheap["fix"] and "https://" in costly["details"][-1]
    assert recompile["check"] == "recompiles" and f"1. gate_s.py:{costly['location']['line']}: " in run.output
    anatomy = found["measurement"]["anatomy"]
    assert 0 < anatomy["compiled_time"] < 0.5 and all("tracing" in each["seconds"] for each in anatomy["compiles"])


def test_names_and_source_lines_stay_text(explained):
    project, _ = explained
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(page := (project.root / "e.html").read_text())
    assert "&lt;img src=x&gt;" in page and tags.isdisjoint({"script", "img"})
    assert "`time.sleep(0.2) # costly <img src=x> | @team`" in (project.root / "e.md").read_text()


def test_a_case_that_cannot_be_measured_is_an_error(explained):
    run = explained[0].gate("explain", "-k", "raises", "--device", "cpu")
    assert run.code == 3 and "planted" in run.output
