"""A variation's inputs are valid, the code in a finding builds the same ones, and the guards' boundaries are found."""

import collections
from contextlib import ExitStack, nullcontext

import pytest
import torch

from compile_gate import Call, Workload
from compile_gate.checks.shared import variation_code
from compile_gate.schema.variations import Edit, Variation
from compile_gate.torch_compat import dispatch
from compile_gate.torch_compat.atomics import kernels_with_atomic_adds
from compile_gate.torch_compat.cuda_graphs import Captures
from compile_gate.torch_compat.dynamo import DynamoWatch
from compile_gate.torch_compat.graph_shapes import GraphRun
from compile_gate.worker.variations import arguments, choosing, contents, model_changes
from compile_gate.worker.variations.sizes import Sizes
from compile_gate.worker.variations.undefined import UndefinedResults
from compile_gate.worker.workload.driver import Driver

RESIZES = ("repeat", "repeat_scaled", "repeat_interleave", "count_on", "clamp")


@pytest.mark.parametrize(
    ("edit", "size"),
    [
        *(({"operation": operation, "dims": (1,), "length": 3}, size) for operation in RESIZES for size in (2, 8)),
        ({"operation": "roll", "dims": (0, 3)}, 0),
        ({"operation": "scale", "number": 0.75}, 0),
        *(({"operation": operation}, 0) for operation in ("transpose", "channels_last", "offset")),
    ],
)
def test_the_code_in_a_finding_builds_the_input_that_was_tried(edit, size):
    declared = 9 * torch.rand(2, 3, 4, 5)
    kind = "strides" if edit.keys() == {"operation"} else "size"
    variation = Variation(kind=kind, edits=(Edit(path="kwargs['batch']['x']", **edit),), size=size)
    tried = arguments.varied_call(Call(batch={"x": declared}), variation).kwargs["batch"]["x"]
    kwargs = {"batch": {"x": declared}}
    exec("\n".join(variation_code.assignments(variation)), {"torch": torch, "kwargs": kwargs})
    pasted = kwargs["batch"]["x"]
    assert torch.equal(tried, pasted) and tried.data_ptr() != declared.data_ptr()
    assert (tried.stride(), tried.storage_offset()) == (pasted.stride(), pasted.storage_offset())


def test_a_varied_call_keeps_its_containers_and_its_shared_tensors():
    x, pair = torch.randn(4, requires_grad=True), collections.namedtuple("Pair", "x scale")
    call = Call(x, pair(x, 2), collections.UserDict(x=x))
    varied = arguments.varied_call(call, Variation(kind="data", edits=tuple(contents.other_data("args[0]", x))))
    first, in_pair, in_dict = varied.args
    assert first is in_pair.x is in_dict["x"] and first is not x and first.requires_grad and first.is_leaf
    assert call.args[2]["x"] is x and in_pair.scale == 2


@pytest.mark.parametrize(
    "tensor",
    [torch.ones(5, 5).tril(), torch.arange(6), torch.tensor([0, 3, 3, 9]), torch.tensor([[1, 1, 0]]), torch.tensor(3)],
)
def test_masks_positions_and_offsets_get_no_other_data(tensor):
    assert list(contents.other_data("args[0]", tensor)) == []


def test_other_data_for_an_expanded_tensor_keeps_the_strides_that_the_guards_check():
    row = torch.randn(5)
    declared = row.expand(3, 5)
    variation = Variation(kind="data", edits=tuple(contents.other_data("args[0]", declared)))
    (varied,) = arguments.varied_call(Call(declared), variation).args
    assert varied.stride() == (0, 1) and not torch.equal(varied, declared)


def driver_of(model, folder):
    return Driver(Workload(model, [()]), model, torch.device("cpu"), folder)


def test_a_model_that_refuses_to_load_is_put_back_without_a_second_error(tmp_path):
    class Refusing(torch.nn.Linear):
        def load_state_dict(self, *args, **kwargs):
            super().load_state_dict(*args, **kwargs)
            raise NotImplementedError

    model = Refusing(2, 2)
    before = model.weight.detach().clone()
    variation = Variation(kind="load_state_dict", parameters=("model.weight",))
    with ExitStack() as undo, pytest.raises(NotImplementedError):
        model_changes.change_models(undo, driver_of(model, tmp_path), variation)
    assert torch.equal(model.weight, before)


def test_a_loader_that_changes_what_it_is_given_does_not_spoil_the_saved_weights(tmp_path):
    class Scaling(torch.nn.Linear):
        def load_state_dict(self, state, **kwargs):
            super().load_state_dict({name: value.mul_(2) for name, value in state.items()}, **kwargs)

    model = Scaling(2, 2)
    before = model.weight.detach().clone()
    driver = driver_of(model, tmp_path)
    with ExitStack() as undo:
        model_changes.change_models(undo, driver, Variation(kind="load_state_dict", parameters=("model.weight",)))
        assert torch.equal(model.weight, 2 * before.roll(1))
    assert torch.equal(model.weight, before)
    assert torch.equal(driver.restorer.start_of(model.weight).saved, before)


def test_weights_that_an_earlier_call_changed_are_put_back_as_that_call_left_them(tmp_path):
    model = torch.nn.Linear(2, 2)
    driver = driver_of(model, tmp_path)
    trained = model.weight.detach().add_(1).clone()
    with ExitStack() as undo:
        model_changes.change_models(undo, driver, Variation(kind="weights", parameters=("model.weight",)))
        assert torch.equal(model.weight, trained / 2)
    assert torch.equal(model.weight, trained)


def sizes_tried(function, *args):
    """Compile a function with dynamic shapes, and return the varied calls that need no new compile."""
    runs = []
    torch.compiler.reset()
    with ExitStack() as undo:
        watch = DynamoWatch(undo, nullcontext)
        watch.on_run = lambda graph, inputs: runs.append(GraphRun(graph.shapes, inputs))
        torch.compile(function, backend="eager", dynamic=True)(*args)
    variations = Sizes(0, arguments.editable(Call(*args)), runs, "cpu").without_compiling()
    return [arguments.varied_call(Call(*args), variation).args for variation in variations]


def test_both_sides_of_a_guards_boundary_are_tried():
    calls = sizes_tried(lambda x: x.sin() if 3 * len(x) < 500 else x.cos(), torch.randn(10))
    assert {len(x) for (x,) in calls} >= {2, 11, 166, 167, 4097}


def test_sizes_keep_the_multiple_that_a_guard_asks_for():
    calls = sizes_tried(lambda x: x.view(-1, 8).sum(1), torch.randn(32))
    assert len(calls) > 5 and all(len(x) % 8 == 0 for (x,) in calls if len(x) > 1)


def test_tied_sizes_change_together():
    calls = sizes_tried(lambda x, edges: x * edges.diff(), torch.randn(10), torch.randn(11))
    assert len(calls) > 5 and all(len(edges) == len(x) + 1 for x, edges in calls)


def test_indices_stay_in_range_when_their_target_is_cut():
    calls = sizes_tried(lambda x, index: x[index], torch.randn(10), torch.tensor([9, 0, 4, 4, 7]))
    assert min(len(x) for x, _ in calls) <= 2 and all(index.max() < len(x) for x, index in calls)


def test_offsets_still_reach_the_end_of_their_dimension():
    calls = sizes_tried(lambda x, offsets: x.sum() + offsets, torch.randn(10), torch.tensor([0, 3, 4, 10]))
    assert calls and all(offsets[-1] == len(x) for x, offsets in calls)


def test_a_size_whose_cost_grows_with_its_square_stays_smaller():
    assert 100 < max(len(x) for (x,) in sizes_tried(lambda x: (x[:, None] * x).softmax(0), torch.randn(10))) < 2000


@pytest.mark.parametrize(
    ("operator", "repeated", "distinct"),
    [
        (lambda values: values.topk(2), [3.0, 1.0, 3.0], [3.0, 1.0, 2.0]),
        (lambda values: values.argsort(), [1.0, 2.0, 1.0], [3.0, 1.0, 2.0]),
        (lambda values: values.topk(1), [[3.0, 3.0], [1.0, 2.0]], [[3.0, 1.0], [3.0, 1.0]]),
        (lambda values: values.topk(1, dim=0), [[3.0, 1.0], [3.0, 2.0]], [[3.0, 3.0], [1.0, 1.0]]),
        (lambda values: values.bfloat16().topk(1), [[3.0, 3.0, 1.0]], [[3.0, 1.0, 1.0], [1.0, 0.0, 0.0]]),
        (lambda values: values.sort(dim=0, stable=False), [[1.0, 2.0], [1.0, 3.0]], [[1.0, 1.0], [2.0, 2.0]]),
        (lambda values: values.kthvalue(1, 0), [[1.0, 2.0], [1.0, 3.0]], [[1.0, 1.0], [2.0, 2.0]]),
        (lambda values: values.median(1), [[1.0, 1.0, 2.0]], [[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]),
        (lambda index: torch.zeros(4).index_put_((index,), torch.arange(3.0)), [1, 0, 1], [1, 0, 2]),
        (lambda index: torch.zeros(4).index_copy(0, index, torch.arange(3.0)), [1, 0, 1], [1, 0, 2]),
        (lambda index: torch.zeros(4).scatter(0, index, torch.arange(3.0)), [1, 0, 1], [1, 0, 2]),
    ],
)
def test_ties_and_double_writes_are_undefined(operator, repeated, distinct):
    def is_undefined(values):
        undefined = UndefinedResults()
        with dispatch.Listening(undefined.hear):
            operator(torch.tensor(values))
        return bool(undefined.operators)

    assert is_undefined(repeated) and not is_undefined(distinct)


def test_a_stable_sort_defines_the_order_of_ties():
    undefined = UndefinedResults()
    with dispatch.Listening(undefined.hear):
        torch.ones(3).sort(stable=True)
    assert not undefined.operators


def test_only_kernels_with_atomic_adds_are_named():
    source = (
        "fused_sin = async_compile.triton('tl.store(x)')\nfused_index_add = async_compile.triton('tl.atomic_add(x)')\n"
    )
    assert kernels_with_atomic_adds(source) == ["fused_index_add"]


@pytest.mark.cuda
def test_a_cuda_graph_is_counted_once_for_each_length():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.softmax(-1), mode="reduce-overhead", dynamic=True)
    with ExitStack() as undo:
        captures = Captures(undo, torch.device("cuda"))
        for length in (5, 6, 7) * 4:
            torch.compiler.cudagraph_mark_step_begin()
            compiled(torch.randn(length, 128, device="cuda"))
    assert captures.recorded == 3 < captures.replays


@pytest.mark.cuda
def test_a_cuda_graph_that_is_recorded_again_for_a_moved_cache_counts_once():
    torch.compiler.reset()
    compiled = torch.compile(lambda cache: cache.softmax(-1), mode="reduce-overhead")
    caches = [torch.randn(4, 128, device="cuda") for _ in range(5)]
    with ExitStack() as undo:
        captures = Captures(undo, torch.device("cuda"))
        for cache in caches:
            torch._dynamo.mark_static_address(cache, guard=False)
            torch.compiler.cudagraph_mark_step_begin()
            compiled(cache)
    assert captures.recorded == 1 and captures.captures > 3


def test_a_tensor_with_a_static_address_gets_no_offset(tmp_path):
    static = torch.randn(3)
    torch._dynamo.mark_static_address(static)
    driver = Driver(Workload(torch.add, [Call(static, torch.randn(3))]), torch.add, torch.device("cpu"), tmp_path)
    (variation,) = choosing._CallVariations(driver, 0, []).strides()
    assert variation.edits == (Edit(path="args[1]", operation="offset"),)


def test_a_slice_with_a_static_address_stays_aligned_at_another_size():
    static = torch.randn(4, 4)[1:]
    torch._dynamo.mark_static_address(static)
    edit = Edit(path="args[0]", operation="repeat", dims=(1,), length=4)
    (varied,) = arguments.varied_call(Call(static), Variation(kind="size", edits=(edit,), size=3)).args
    assert varied.data_ptr() % 16 == 0
