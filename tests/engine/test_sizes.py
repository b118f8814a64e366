"""Large values, tensor subclasses, admission by memory, and long or crowded runs."""

import dataclasses
import os
import threading
from types import SimpleNamespace

import pytest
import torch
from support import TESTS, UNTIMED, Project, expectations

from compile_gate.engine.heartbeat import Heartbeat
from compile_gate.engine.timing.device_lock import DeviceLock
from compile_gate.engine.workers.admission import Admission, Need
from compile_gate.engine.workers.process import Cancelled
from compile_gate.schema.protocol import Machine, Tolerance
from compile_gate.torch_compat import precision
from compile_gate.worker.values import closeness, sketch
from compile_gate.worker.values.store import ValueFile
from compile_gate.worker.workload import chunks
from compile_gate.worker.workload.copies import InitialValue, Keep

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sizes(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("sizes") / "project", device)
    project.copy(TESTS / "suites/gate_sizes.py")
    return project.gate("refresh", *UNTIMED)


@pytest.mark.parametrize(("name", "check"), expectations("gate_sizes.py"))
def test_verdict(sizes, device, name, check):
    verdict = sizes.case(name)["verdict"]
    if name.startswith("distributed") and device == "cuda":
        assert verdict == "skip"
    else:
        assert verdict == "pass" if check == "none" else check in sizes.failed(name), sizes.output


def test_a_finding_in_a_sketch_names_the_block(sizes):
    (finding,) = sizes.findings("one_element_of_a_large_gradient", "gradients")
    assert "blocks of 4 elements" in finding["message"] and "begins at [1234, 2344]" in finding["message"]


def test_a_wrong_factor_is_caught_where_the_size_of_the_error_would_pass(sizes):
    name = "gradient_scaled_by_little_more_than_it_is_rounded"
    found = sizes.measured(name)["values"]["differences"][0]["elements"]["reference"]
    assert found["compiled"]["relative_rms"] < 3 * found["eager"]["relative_rms"]
    assert "On the whole it is 1.1 times" in sizes.findings(name, "gradients")[0]["message"]


def test_a_large_model_in_half_precision_is_arbitrated_in_float32_by_its_eager_build(sizes):
    case = sizes.case("rounding_against_a_float32_reference")
    assert case["measurement"]["values"]["reference_dtype"] == "float32"
    assert set(case["build_seconds"]) == {"eager build", "compiled build"}
    assert "Against float32" in sizes.findings("one_element_against_a_float32_reference")[0]["message"]


def test_the_memory_of_a_quantized_weight_is_that_of_its_codes(sizes):
    memory = sizes.measured("quantized_weight")["memory"]
    assert memory["peak_bytes"] - memory["working_bytes"] == 3072 * 8 + 8 * 4 + 4 * 3072 * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.float8_e4m3fn])
def test_every_element_counts_in_a_digest(device, dtype):
    tensor = torch.ones(1031, 1033, device=device).to(dtype)
    seen = {chunks.digest(tensor), chunks.digest(tensor.T.contiguous().T)}
    assert len(seen) == 1
    for place in ((0, 0), (500, 777), (1030, 1032)):
        tensor[place] = 2
        seen.add(chunks.digest(tensor))
    assert len(seen) == 4


@pytest.mark.parametrize("shape", [(), (0, 3), (1000,), (7, 9, 11), (3, 200)])
def test_chunks_are_the_elements_in_order(shape):
    tensor = torch.randn(shape)
    for each in (tensor, tensor.permute(*reversed(range(len(shape)))) if shape else tensor):
        pieces = list(chunks.flat_chunks(each, 64))
        assert torch.equal(torch.cat([torch.empty(0), *pieces]), each.flatten())
        assert all(len(piece) == 64 for piece in pieces[:-1])


def test_small_tensors_are_kept_whole_and_all_fit_the_budget():
    sizes = [100] * 50 + [10**6, 10**8]
    limit = sketch.limit_for(sizes, 100_000)
    blocks = [sketch.block_for(size, limit) for size in sizes]
    assert blocks[:50] == [1] * 50
    assert sum(size if block == 1 else 2 * size / block for size, block in zip(sizes, blocks, strict=True)) <= 100_000


@pytest.fixture
def compare(tmp_path, device):
    file = ValueFile(tmp_path)

    def compare(ours, theirs, limits=(2**12, 2**12), **tolerance):
        kept = (file.keep(tensor.to(device), limit) for tensor, limit in zip((ours, theirs), limits, strict=True))
        leaves = [dataclasses.replace(leaf, label="float32") for leaf in kept]
        return closeness.wrong_elements(*leaves, Tolerance(**tolerance), torch.device(device), coarsest_rtol=0)

    return compare


VALUES = torch.randn(1500, 1500, generator=torch.Generator().manual_seed(0))
NOISE = torch.rand(1500, 1500, generator=torch.Generator().manual_seed(1)) * 2 - 1


@pytest.mark.parametrize("limits", [(2**12, 2**12), (2**12, 2**16), (2**30, 2**12), (2**30, 2**30)])
def test_values_that_were_kept_in_different_blocks_are_compared_all_the_same(compare, limits):
    assert compare(VALUES * (1 + 1e-7 * NOISE), VALUES, limits) is None
    spiked = VALUES.clone()
    spiked[1499, 1000] += 0.1
    found = compare(spiked, VALUES, limits)
    assert (
        found.wrong == 1
        and 0 <= 1499 * 1500 + 1000 - (found.worst_index[0] * 1500 + found.worst_index[1]) < found.block
    )
    assert compare(VALUES + 0.01 * NOISE, VALUES, limits).error_rms == pytest.approx(0.01 / 3**0.5, rel=0.1)


@pytest.mark.parametrize(("error", "fails"), [(0.0099, False), (0.013, True)])
def test_a_stated_tolerance_holds_for_a_sketch(compare, error, fails):
    assert bool(compare(VALUES + error * NOISE.sign(), VALUES, atol=0.01, rtol=0)) == fails


def test_a_sketch_sees_a_nan_and_two_swapped_elements(compare):
    poisoned, swapped = VALUES.clone(), VALUES.clone()
    poisoned[7, 7] = torch.nan
    swapped[0, :2] = VALUES[0, :2].flip(0)
    assert compare(poisoned, VALUES).largest_error is None and compare(swapped, VALUES).wrong == 1


def test_the_reference_widens_a_product_of_float8_matrices(device):
    left, right = (torch.randn(32, 32, device=device).to(torch.float8_e4m3fn) for _ in range(2))
    scales, bias = torch.rand(32, device=device), torch.randn(32, device=device).bfloat16()
    with precision.widened(torch.float64, []):
        product = torch._scaled_mm(left, right.T, scales[:, None], scales[None], bias, out_dtype=torch.bfloat16)
    expected = (left.double() @ right.double().T) * scales[:, None].double() * scales.double() + bias.double()
    torch.testing.assert_close(product, expected)


def test_a_large_copy_in_a_file_restores_its_tensor(tmp_path, device):
    tensor = torch.randn(4096, 2100, device=device).T
    first, start = tensor.clone(), InitialValue(tensor, Keep.OFF_DEVICE, tmp_path)
    tensor[2099, 4095] += 1
    assert start.changed()
    start.restore()
    assert torch.equal(tensor, first) and not start.changed()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_change_is_one_of_bits_or_of_the_dtype(tmp_path, dtype):
    tensor = torch.tensor([0.0, float("nan")], dtype=dtype)
    start = InitialValue(tensor, Keep.BESIDE_IT, tmp_path)
    assert start.equals_its_copy_in_memory() and not start.changed()
    tensor[0] = -0.0
    assert start.changed()
    start.restore()
    tensor.data = tensor.view(torch.float16)
    assert start.changed()


@pytest.mark.parametrize(
    ("inside", "measured", "next_one", "enters"),
    [
        (Need(size_bytes=40), 0.0, Need(size_bytes=60), True),
        (Need(size_bytes=40), 0.0, Need(size_bytes=61), False),
        (Need(size_bytes=40), 0.0, Need(size_bytes=None), True),
        (Need(size_bytes=60), 0.0, Need(size_bytes=None), False),
        (Need(size_bytes=None), 0.1, Need(size_bytes=None), True),
        (Need(size_bytes=None), 0.1, Need(size_bytes=80), True),
        (Need(size_bytes=None), 0.6, Need(size_bytes=None), False),
        (Need(size_bytes=None), 0.6, Need(size_bytes=50), False),
        (Need(size_bytes=1), 0.0, Need(size_bytes=1, alone=True), False),
        (Need(size_bytes=1, alone=True), 0.0, Need(size_bytes=1), False),
    ],
)
def test_a_case_is_admitted_when_its_memory_is_free(inside, measured, next_one, enters):
    stop = threading.Event()
    stop.set()  # so that a case which would wait gives up
    admission = Admission(100, stop, SimpleNamespace(share=lambda: measured))
    admission.enter("a", inside)
    if not enters:
        with pytest.raises(Cancelled):
            admission.enter("b", next_one)
        admission.leave("a")
    admission.enter("b", next_one)
    assert admission.others("a") == ["b"]


@pytest.mark.parametrize(("host_share", "leaves"), [(0.5, []), (0.9, ["newer"])])
def test_the_newest_case_of_unknown_size_leaves_before_the_host_is_full(host_share, leaves):
    admission = Admission(100, threading.Event(), SimpleNamespace(share=lambda: 0, host_share=lambda: host_share))
    cases = {"older": None, "newer": None, "measured": None, "known": 10}
    for case, size_bytes in cases.items():
        admission.enter(case, Need(size_bytes=size_bytes))
    admission.measured("measured", 10)
    assert [case for case in cases if admission.must_leave(case)] == leaves


def test_the_heartbeat_says_what_is_watched():
    heartbeat, said, heard = Heartbeat(period_s=0.001), [], threading.Event()
    with (
        heartbeat.watched(lambda: "s/f: eager build, factory"),
        heartbeat.beating(lambda line: (said.append(line), heard.set())),
    ):
        assert heard.wait(60)
    assert said[0].endswith(" s] s/f: eager build, factory")


def test_the_holder_of_a_lock_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILE_GATE_LOCKS", str(tmp_path))
    turns = DeviceLock(Machine(device="cpu"), threading.Event())
    with turns.timing():
        assert turns.holders() == "another case of this run"
        mine = os.getpid()
        monkeypatch.setattr(os, "getpid", lambda: 1)
        assert turns.holders().startswith(f"process {mine} of ")


@pytest.mark.slow
def test_a_long_factory_shows_progress_in_a_log(project):
    project.suite(
        "@case(eager_only=True)\ndef f(ctx):\n    time.sleep(55)\n    return Workload(torch.sin, [(torch.ones(2),)])"
    )
    assert "s] s/f: eager build, factory" in project.gate("refresh", *UNTIMED).output


def test_a_full_disk_is_named(project):
    project.suite(
        """
        from compile_gate.worker.values import store

        @case(backend="aot_eager")
        def f(ctx):
            store.tempfile.mkstemp = lambda **_: (os.open("/dev/full", os.O_WRONLY), "/dev/full")
            return Workload(lambda x: x + 1, [(torch.ones(2),)])
        """
    )
    run = project.gate("refresh", *UNTIMED)
    assert run.code == 3 and "The disk is full." in run.case("f")["errors"][0]["message"]
