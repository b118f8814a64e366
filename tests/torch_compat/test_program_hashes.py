"""A program has one hash on every GPU of a machine, since they share a baseline."""

import pytest
import torch
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation

from compile_gate.torch_compat import graph_hashes

PYTHON = """
meta = {{'device': DeviceProperties(type='cuda', index={0}, multi_processor_count=132, cc=90)}}
with torch.cuda._DeviceGuard({0}):
    torch.cuda.set_device({0})
    stream{0} = get_raw_stream({0})
    raw_stream{0} = get_raw_stream({0})
    kernel.run(arg0_1, buf1, 1, stream=stream{0})
    buf2 = aten.full.default([1], 1, device=device(type='cuda', index={0}))
arg0_1 = rand_strided((4, ), (1, ), device='cuda:{0}', dtype=torch.float32)
"""
CPP = """
AOTICudaGuard device_guard({0});
aoti_torch_get_current_cuda_stream({0}, (void**)&stream{0});
aoti_torch_empty_strided(1, sizes, strides, cached_torch_dtype_float32, cached_torch_device_type_cuda, {0}, &buf0);
"""


def graph_hash(*devices):
    graph = torch.fx.Graph()
    graph.output([graph.call_function(torch.arange, (4,), {"device": device}) for device in devices])
    return graph_hashes.of_graph(torch.fx.GraphModule({}, graph))


@pytest.mark.parametrize("form", [str, torch.device])
@pytest.mark.parametrize("index", [1, 12])
def test_a_graph_has_one_hash_on_every_gpu(form, index):
    assert graph_hash(form(f"cuda:{index}")) == graph_hash(form("cuda:0"))


@pytest.mark.parametrize("code", [PYTHON, CPP], ids=["python", "cpp"])
@pytest.mark.parametrize("index", [1, 12])
def test_generated_code_has_one_hash_on_every_gpu(code, index):
    assert graph_hashes.of_code(code.format(index)) == graph_hashes.of_code(code.format(0))


def test_a_program_on_two_gpus_is_not_that_on_one():
    assert graph_hash("cuda:1", "cuda:2") != graph_hash("cuda:1", "cuda:1")


def test_the_hashes_that_baselines_hold_stay():
    found = [graph_hash("cpu"), graph_hash("cuda:1", "cuda:0"), graph_hashes.of_code(PYTHON.format(0))]
    assert found == ["ee8448d34a38", "c78bd391ff70", "de039bed9e6f"]


def hash_of_triton_calls(*indexes):
    graph = torch.fx.Graph()
    for kernel, constants in indexes:
        graph.call_function(triton_kernel_wrapper_mutation, (), {"kernel_idx": kernel, "constant_args_idx": constants})
    graph.output(None)
    return graph_hashes.of_graph(torch.fx.GraphModule({}, graph))


def test_a_graph_with_triton_kernels_keeps_its_hash_when_it_is_traced_again():
    first = hash_of_triton_calls((0, 0), (0, 1))
    assert first == hash_of_triton_calls((2, 5), (2, 6))
    assert first != hash_of_triton_calls((0, 0), (1, 1))
