"""Tiny models with the graph break or the recompile that a public report describes. Each docstring names its report.

Some repairs were added after these reports had been read. They are the first that a search for breaks and
recompiles gave, in its order, without those that name no construct or that the installed torch traces.
"""

import copy
import math
import warnings
import zlib

import torch
from torch import nn

from compile_gate import Call, Workload, case


@case
def experts_split_by_count(ctx):
    """github.com/PrimeIntellect-ai/prime-rl/issues/996"""
    weights = torch.randn(3, 8, 8)

    def experts(tokens, counts):
        groups = tokens.tanh().split(counts.tolist())
        return torch.cat([group @ weights[number] for number, group in enumerate(groups)])

    return Workload(experts, [Call(torch.randn(9, 8), torch.tensor(counts)) for counts in ([2, 3, 4], [4, 3, 2])])


@case
def function_with_setup_context(ctx):
    """github.com/pytorch/pytorch/issues/160757"""

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x**3

        @staticmethod
        def setup_context(context, inputs, output):
            context.save_for_backward(*inputs)

        @staticmethod
        def backward(context, gradient):
            return 3 * gradient * context.saved_tensors[0] ** 2

    return Workload(lambda x: Cube.apply(x.sin()).cos(), [Call(torch.randn(8, requires_grad=True))], grad=True)


@case
def aligned_pointer(ctx):
    """github.com/pytorch/pytorch/issues/128071"""

    def normalise(x):
        x = x.sin()
        if x.data_ptr() % 16:
            x = x.clone()
        return nn.functional.layer_norm(x, (8,))

    return Workload(normalise, [Call(torch.randn(4, 8))])


@case
def decoder_until_stop(ctx):
    """github.com/pytorch/torchdynamo/issues/330"""

    def decode(state):
        frames = []
        while True:
            state = state * 0.5
            frames.append(state)
            if state.abs().max() < 0.1:
                break
        return torch.stack(frames).sum(0)

    return Workload(decode, [Call(torch.full((8,), start)) for start in (1.0, 3.0)])


@case
def processor_for_each_block(ctx):
    """github.com/pytorch/pytorch/issues/163329"""

    class Processor:
        def __call__(self, layer, x):
            return layer(x).relu()

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.processor = nn.Linear(8, 8), Processor()

        def forward(self, x):
            return self.processor(self.layer, x)

    model = nn.Sequential(Block(), Block(), Block())
    if ctx.compiled:
        for block in model:
            block.compile(**ctx.compile_kwargs)
    return Workload(model, [Call(torch.randn(4, 8))], self_compiled=True)


@case
def filter_step_by_index(ctx):
    """github.com/pytorch/pytorch/issues/99091"""

    def update(mean, observations, t):
        return mean + 0.1 * (observations[t] - mean)

    mean, observations = torch.zeros(8), torch.randn(6, 8)
    return Workload(update, [Call(mean, observations, t) for t in range(6)])


@case
def prompts_of_other_lengths(ctx):
    """github.com/Comfy-Org/ComfyUI/issues/9289"""

    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 8)

        def forward(self, text, rotary):
            return (self.project(text) * rotary).mean(1)

    return Workload(Text(), [Call(torch.randn(2, length, 8), torch.randn(1, length, 8)) for length in (21, 6, 9)])


@case
def shallow_copy_of_a_tensor(ctx):
    """github.com/pytorch/pytorch/issues/107570"""
    return Workload(lambda x: copy.copy(x.sin()).relu(), [Call(torch.randn(8))])


@case
def log2_of_a_size(ctx):
    """github.com/foundation-model-stack/foundation-model-stack/pull/32"""
    return Workload(lambda x: x * 2 ** math.floor(math.log2(x.shape[0])), [Call(torch.randn(6))])


@case
def asserts_that_a_class_exists(ctx):
    """github.com/pytorch/pytorch/issues/125138"""

    class Optional(torch.autograd.Function):
        pass

    def forward(x):
        y = x.relu()
        assert Optional is not None
        return y.square().sum()

    return Workload(forward, [Call(torch.randn(8))])


@case
def checks_the_padding_side(ctx):
    """github.com/huggingface/transformers/pull/37944"""

    def attend(x, mask):
        x = x.tanh()
        pads_on_the_right = mask[:, -1].sum().item() != x.shape[0]
        if pads_on_the_right:
            raise ValueError("Pad on the left.")
        return x * mask

    return Workload(attend, [Call(torch.randn(2, 4), torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]]))])


@case
def calls_a_c_extension(ctx):
    """github.com/thu-ml/SageAttention/issues/73"""

    def quantise(x):
        x = x.sin()
        return x * (zlib.crc32(b"scale") % 7 + 1)

    return Workload(quantise, [Call(torch.randn(8))])


@case
def warns_of_an_old_argument(ctx):
    """github.com/pytorch/torchtitan/pull/2684"""

    def attend(scores, with_sums=True):
        scores = scores.tanh()
        if with_sums:
            warnings.warn("with_sums is deprecated", FutureWarning, stacklevel=2)
        return scores.softmax(-1), scores.logsumexp(-1)

    return Workload(attend, [Call(torch.randn(4, 4))])


@case
def windows_from_lengths(ctx):
    """github.com/huggingface/transformers/pull/45816"""

    def encode(x, bounds):
        for _ in range(2):
            lengths = bounds[1:] - bounds[:-1]
            x = torch.cat([(window @ window.T).softmax(-1) @ window for window in x.split(lengths.tolist())])
        return x.tanh()

    return Workload(encode, [Call(torch.randn(7, 8), torch.tensor([0, 3, 7]))])


@case
def attention_kept_out_of_the_block(ctx):
    """github.com/pytorch/pytorch/issues/143163"""

    @torch.compiler.disable(recursive=False)
    def attention(x):
        return (x @ x.T).softmax(-1) @ x

    return Workload(lambda x: attention(x.tanh()).relu(), [Call(torch.randn(4, 8))])
