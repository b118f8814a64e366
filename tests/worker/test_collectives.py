"""What only NCCL and a GPU do, with stand-ins for both. `tests/engine/test_nccl.py` has the real things."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import UNTIMED, Project, before_and_after

from compile_gate.schema.protocol import Inspect
from compile_gate.torch_compat import process_groups
from compile_gate.torch_compat.profiler import Launched, Span
from compile_gate.worker import machine
from compile_gate.worker.probes import device_time

SUITE = """
import torch.distributed as dist
import torch.distributed._symmetric_memory

AFTER = os.environ["SIDE"] == "after"
symm_mem = torch.ops.symm_mem


class Graph:
    "Like a CUDA graph, it replays nothing through the dispatcher."
    def capture_begin(self): pass
    def capture_end(self): pass
    def replay(self): pass


def gathered_product(A, Bs, gather_dim, group_name):
    whole = A.new_zeros(4 * len(A), A.shape[1])
    dist.all_gather(list(whole.chunk(4)), A)
    return whole, [whole @ B for B in Bs]


torch.cuda.CUDAGraph = Graph
on_cpu = torch.library.Library("symm_mem", "IMPL", "CPU")
on_cpu.impl("one_shot_all_reduce", lambda x, *_: x.clone())
on_cpu.impl("fused_all_gather_matmul", gathered_product)
on_cpu.impl("fused_matmul_reduce_scatter", lambda A, B, *_: (A @ B).chunk(4)[0])
later_torch = torch.library.Library("c10d", "FRAGMENT")
for name in ("gather_into_tensor_", "shuffle_"):
    if not hasattr(torch.ops.c10d, name):
        group = "__torch__.torch.classes.c10d.ProcessGroup process_group"
        later_torch.define(f"{name}(Tensor output, Tensor input, {group}, int root_rank) -> ()")
        later_torch.impl(name, lambda *_: None, "CPU")


@case(ranks=4, simulate=True, eager_only=True, params={"grows": [False, True]})
def replayed(ctx, grows):
    graph, unused, x = Graph(), Graph(), torch.ones(8)
    unused.capture_begin()
    dist.broadcast(x, 0)
    unused.capture_end()
    graph.capture_begin()
    dist.all_reduce(x)
    if grows and AFTER:
        dist.all_reduce(x[:2])
    graph.capture_end()

    def step(x):
        graph.replay()
        graph.replay()
        return x.sin()

    return Workload(step, [(x,)])


@case(ranks=4, simulate=True, backend="eager")
def new_on_symmetric_memory(ctx):
    name = dist.group.WORLD.group_name

    def step(x):
        y = x.sin()
        if AFTER:
            y = symm_mem.one_shot_all_reduce(y, "sum", name)
        return y

    return Workload(step, [(torch.ones(8),)])


@case(ranks=4, simulate=True, eager_only=True)
def fused(ctx):
    name, up, down = dist.group.WORLD.group_name, torch.ones(8, 64), torch.ones(64, 16)

    def step(x):
        _, (hidden,) = symm_mem.fused_all_gather_matmul(x, [up], 0, name)
        return symm_mem.fused_matmul_reduce_scatter(hidden, down, "sum", 0, name)

    return Workload(step, [(torch.ones(2, 8),)])


@case(ranks=1, eager_only=True)
def of_a_later_torch(ctx):
    def step(x):
        for operator in (torch.ops.c10d.gather_into_tensor_, torch.ops.c10d.shuffle_):
            operator(torch.empty_like(x), x, dist.group.WORLD.boxed(), 0)
        return x.sin()

    return Workload(step, [(torch.ones(8),)])


@case(ranks=1, eager_only=True)
def sparse(ctx):
    def step(x):
        gradient = x.to_sparse()
        dist.all_reduce(gradient)
        return gradient.to_dense()

    return Workload(step, [(torch.eye(4),)])
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("collectives") / "project")
    project.suite(SUITE)
    before, after = before_and_after(project, *UNTIMED)
    assert before.code == 0, before.output
    return project, after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "counts", "size_bytes"),
    [
        ("replayed[grows=False]", {"all_reduce": 2}, {"all_reduce": 64}),
        ("fused", {"all_gather": 1, "reduce_scatter": 1}, {"all_gather": 8 * 8 * 4, "reduce_scatter": 8 * 16 * 4}),
        ("of_a_later_torch", {"gather": 1, "shuffle": 1}, {"gather": 32, "shuffle": 32}),
        ("sparse", {"all_reduce": 1}, {"all_reduce": 64}),
    ],
)
def test_an_unchanged_case_passes_with_each_collective_counted(runs, name, counts, size_bytes):
    run = runs[1]
    assert run.case(name)["verdict"] == "pass", run.output
    found = run.measured(name)["collectives"]
    assert {event["kind"]: event["count"] for event in found["events"]} == counts
    assert found["size_bytes"] == size_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "code"),
    [("replayed[grows=True]", "dist.all_reduce(x[:2])"), ("new_on_symmetric_memory", "y = symm_mem.one_shot")],
)
def test_a_new_collective_fails_at_its_line(runs, name, code):
    project, run = runs
    (finding,) = run.findings(name, "collectives")
    assert finding["location"] == project.line_of("gate_s.py", code)


def test_a_collective_that_returns_no_work_gives_its_tensors():
    tensors = [torch.ones(2)]
    no_work = dist.Work.boxed(None)
    (written,) = process_groups.results_of(torch.ops.c10d.allreduce_.default, (tensors,), (tensors, no_work))
    assert written is tensors[0]


def device_us(*kernels):
    spans = [Span(name, 0, 1000 * time_us) for name, time_us in kernels]
    return device_time.summarize([Launched(["cuLaunchKernel"] * len(spans), spans)], calls=1).total_us


@pytest.mark.parametrize(
    "name",
    [
        "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*, unsigned long, ncclWork*)",
        "ncclSymkDevKernel_AllGather_STMC(ncclSymkDevWorkArgs4K)",
        "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<c10::BFloat16, 16, 8>(c10::BFloat16**)",
        "void (anonymous namespace)::multimem_all_gather_kernel<16>(char*, char*)",
        "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
        "c10d::nvshmem_extension::allToAllV(void*, void*)",
    ],
)
def test_waiting_for_a_peer_is_not_device_time(name):
    assert device_us(("gemm", 50), (name, 30_000)) == 50


@pytest.mark.parametrize(
    "name", ["triton_poi_fused_all_reduce_sin_0", "triton_poi_fused_one_shot_all_reduce_1", "Memcpy DtoD"]
)
def test_work_beside_a_collective_is_device_time(name):
    assert device_us(("gemm", 50), (name, 30)) == 80


@pytest.mark.parametrize(("name", "gpus"), [("NVIDIA H100 80GB HBM3", 2), ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 0)])
def test_mig_instances_are_no_gpus_for_nccl(monkeypatch, name, gpus):
    def properties(device):
        return SimpleNamespace(name=name, uuid=str(device), total_memory=2**30)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert len(machine.inspect(Inspect(device="cuda")).gpus) == gpus
