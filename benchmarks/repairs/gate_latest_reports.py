"""Tiny models with the graph break or the recompile that a public report describes, each named in its docstring.

They were collected without sight of the repairs, in the order in which a fixed list of neutral searches gave them,
without those that show no code, that repeat an earlier one, that need a GPU or several processes, or whose break or
recompile the installed torch no longer has.
"""

import ctypes
import logging

import torch
from functorch.compile import nop
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from compile_gate import Call, Workload, case

logger = logging.getLogger(__name__)


@case
def sign_of_a_sum_picks_the_return(ctx):
    """github.com/guevara/read-it-later/issues/11230"""

    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 8)

        def forward(self, x):
            phase = self.project(x)
            wave = phase.sin() + phase.cos()
            if wave.sum() < 0:
                return wave - phase.tanh()
            return wave + phase.tanh()

    model = Waves()
    nn.init.eye_(model.project.weight)
    return Workload(model, [Call(torch.rand(4, 8) * 0.2 + centre) for centre in (0.7, -2.4)])


@case
def argument_flipped_when_its_sum_is_negative(ctx):
    """discuss.pytorch.org/t/graph-breaks-or-no-graph-breaks-in-torchdynamo/181208"""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 8)

        def forward(self, x, gate):
            hidden = self.project(x)
            squashed = hidden / (1 + hidden.abs())
            if gate.sum() < 0:
                gate = -1 * gate
            return squashed * gate

    return Workload(Gated(), [Call(torch.randn(4, 8), sign * torch.rand(4, 8)) for sign in (1, -1, 1)])


@case
def input_starts_to_require_grad_under_no_grad(ctx):
    """github.com/pytorch/pytorch/issues/131975"""

    class Merge(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(8, 2)

        def forward(self, left, right):
            return self.head((left + right).clamp(min=0))

    calls = [Call(torch.randn(4, 8, requires_grad=flag), torch.randn(4, 8)) for flag in (False, True)]
    return Workload(Merge(), calls, context=torch.no_grad)


@case
def new_backend_for_each_submodule(ctx):
    """github.com/pytorch/pytorch/issues/168373"""

    def build(module):
        if not ctx.compiled:
            return module
        return torch.compile(module, backend=aot_autograd(fw_compiler=nop, bw_compiler=nop), fullgraph=True)

    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 8)

        def forward(self, x):
            return self.project(x).sin()

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = build(Branch()), build(Branch())

        def forward(self, x):
            return self.left(x) + self.right(x)

    return Workload(Pair(), [Call(torch.randn(4, 8))], self_compiled=True)


@case
def weights_paged_in_through_ctypes(ctx):
    """github.com/kijai/ComfyUI-KJNodes/issues/533"""

    def touch_pages(count):
        stamps = (ctypes.c_ulong * count)()
        ctypes.memset(stamps, 1, ctypes.sizeof(stamps))
        return stamps

    def weights_for(layer, x):
        stamps = bytes(touch_pages(layer.pages))
        if stamps != layer.stamps:
            layer.resident = layer.weight.to(x.dtype, copy=True), layer.bias.to(x.dtype, copy=True)
            layer.stamps = stamps
        return layer.resident

    class PagedLinear(nn.Linear):
        pages, stamps, resident = 2, None, None

        def forward(self, x):
            weight, bias = weights_for(self, x)
            return nn.functional.linear(x, weight, bias)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.modulation = nn.LayerNorm(8), nn.Sequential(nn.SiLU(), PagedLinear(8, 16))

        def forward(self, x, condition):
            scale, gate = self.modulation(condition).chunk(2, dim=1)
            return x + gate.tanh() * self.norm(x) * (1 + scale)

    return Workload(Block(), [Call(torch.randn(4, 8), torch.randn(4, 8)) for _ in range(2)])


@case
def called_in_and_out_of_inference_mode(ctx):
    """github.com/pytorch/pytorch/issues/123784"""

    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(8, 8)

        def forward(self, x):
            return self.project(x).cos().sin()

    model = Waves()
    if ctx.compiled:
        model.compile(**ctx.compile_kwargs)

    def run(x, serving):
        with torch.inference_mode() if serving else torch.enable_grad():
            return model(x).detach()

    x = torch.randn(4, 8)
    return Workload(run, [Call(x, True), Call(x, False)], self_compiled=True)


@case
def warning_names_a_default_token(ctx):
    """github.com/tenstorrent/tt-torch/issues/852"""

    class Generator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
            self.stop_ids, self.pad_id = [2], None

        def special_tokens(self):
            stop = torch.tensor(self.stop_ids)
            pad = None if self.pad_id is None else torch.tensor(self.pad_id)
            if pad is None:
                pad = stop[0]
                logger.warning(f"No padding token was given, so token {pad} will pad.")
            return stop, pad

        def forward(self, tokens):
            stop, pad = self.special_tokens()
            following = self.head(self.embed(tokens).mean(1)).argmax(-1)
            return torch.where(torch.isin(tokens[:, -1], stop), pad, following)

    return Workload(Generator(), [Call(torch.tensor([[5, 7, 2], [4, 9, 11]]))])


@case
def scatter_sized_by_its_largest_index(ctx):
    """github.com/rusty1s/pytorch_scatter/issues/457"""

    def sum_by_index(values, index, rows=None):
        shape = list(values.shape)
        if rows is not None:
            shape[0] = rows
        elif index.numel() == 0:
            shape[0] = 0
        else:
            shape[0] = int(index.max()) + 1
        return values.new_zeros(shape).scatter_add_(0, index[:, None].expand_as(values), values)

    class Potential(nn.Module):
        def __init__(self):
            super().__init__()
            self.interact, self.head = nn.Linear(16, 8), nn.Linear(8, 1)

        def forward(self, atoms, centre, neighbour):
            pairs = self.interact(torch.cat([atoms[centre], atoms[neighbour]], -1)).tanh()
            return self.head(atoms + sum_by_index(pairs, centre))

    centre, neighbour = torch.tensor([0, 0, 1, 2, 3, 3]), torch.tensor([1, 3, 0, 3, 0, 2])
    return Workload(Potential(), [Call(torch.randn(4, 8), centre, neighbour)])


@case
def rotary_cache_checked_for_inference_tensors(ctx):
    """github.com/nomic-ai/contrastors/pull/83"""

    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 100.0 ** -torch.linspace(0, 1, 4), persistent=False)
            self.length, self.cos, self.sin = 0, None, None

        def refresh(self, length, dtype):
            if (
                length > self.length
                or self.cos is None
                or self.cos.dtype != dtype
                or (self.training and self.cos.is_inference())
            ):
                self.length = length
                angles = torch.arange(length)[:, None] * self.rates
                self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

        def forward(self, x):
            length = x.shape[1]
            self.refresh(length, x.dtype)
            cos, sin = self.cos[:length], self.sin[:length]
            real, imaginary = x.chunk(2, -1)
            return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)

    model = nn.Sequential(nn.Linear(8, 8), Rotary(), nn.Linear(8, 2)).train()
    return Workload(model, [Call(torch.randn(2, 5, 8)) for _ in range(3)])


@case
def box_sides_read_as_integers(ctx):
    """github.com/pytorch/torchdynamo/issues/1940"""

    class HalfPerimeter(nn.Module):
        def forward(self, corners):
            width = int(corners[2] - corners[0])
            height = int(corners[3] - corners[1])
            return width + height

    boxes = [torch.tensor([step, 2 * step, 40 + 7 * step, 90 + 5 * step]) for step in range(10)]
    return Workload(HalfPerimeter(), [Call(box) for box in boxes])


@case
def step_cache_fenced_with_explicit_breaks(ctx):
    """github.com/vipshop/cache-dit/issues/76"""
    saved = {}

    @torch.compiler.disable
    def barely_moved(probe):
        last = saved.get("probe")
        return last is not None and ((probe - last).abs().mean() / last.abs().mean()).item() < 0.1

    class CachedBlocks(nn.Module):
        def __init__(self):
            super().__init__()
            self.front, self.middle, self.back = (nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            probe = self.front(x).tanh()
            hidden = x + probe
            reuse = barely_moved(probe)
            torch._dynamo.graph_break()
            if reuse:
                torch._dynamo.graph_break()
                hidden = hidden + saved["change"]
            else:
                torch._dynamo.graph_break()
                saved["probe"] = probe
                change = self.middle(hidden).tanh()
                hidden = hidden + change
                torch._dynamo.graph_break()
                saved["change"] = change
            torch._dynamo.graph_break()
            return self.back(hidden)

    x = torch.randn(4, 8)
    return Workload(CachedBlocks(), [Call(x), Call(x + 0.001), Call(-x)], reset=saved.clear)


@case
def chunked_mask_builder_opts_out(ctx):
    """github.com/Lightning-AI/lightning-thunder/issues/2681"""

    class Decoder(nn.Module):
        chunk = 4

        def __init__(self):
            super().__init__()
            self.embed, self.qkv, self.head = nn.Embedding(16, 8), nn.Linear(8, 24), nn.Linear(8, 16)

        def chunk_pattern(self, start, stop):
            places = torch.arange(start, stop)
            chunks = places // self.chunk
            return (chunks[:, None] == chunks) & (places[:, None] >= places)

        @torch.compiler.disable(recursive=False)
        def visible_keys(self, keep, positions):
            mask = (torch.arange(keep.shape[1]) <= positions[:, None]) & keep[:, None]
            if keep.shape[1] > self.chunk:
                start = max(positions[0] - self.chunk + 1, 0)
                stop = start + torch.where(positions[0] < self.chunk, positions[0], self.chunk - 1) + len(positions)
                mask = self.chunk_pattern(start, stop)[-len(positions) :] & keep[:, None, start:stop]
            return mask

        def forward(self, tokens, keep, positions):
            hidden = self.embed(tokens)
            mask = self.visible_keys(keep, positions)
            query, key, value = self.qkv(hidden).chunk(3, -1)
            return self.head(hidden + nn.functional.scaled_dot_product_attention(query, key, value, mask))

    keep = torch.tensor([[True] * 6, [True] * 5 + [False]])
    return Workload(Decoder(), [Call(torch.randint(16, (2, 6)), keep, torch.arange(6))])


@case
def offload_hook_calls_disabled_methods(ctx):
    """github.com/hao-ai-lab/FastVideo/pull/1365"""

    class Store:
        def __init__(self, layer):
            self.layer = layer
            self.parked = {name: value.detach().clone() for name, value in layer.named_parameters()}

        @torch.compiler.disable
        def load(self):
            for name, value in self.layer.named_parameters():
                value.data = self.parked[name].clone()

        @torch.compiler.disable
        def release(self):
            for value in self.layer.parameters():
                value.data = value.new_empty((0,) * value.ndim)

    class OffloadHook:
        def __init__(self, layer):
            self.store = Store(layer)
            self.store.release()

        def before(self, layer, args):
            self.store.load()
            return args

        def after(self, layer, args, output):
            self.store.release()
            return output

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

        def forward(self, x):
            return x + self.down(self.up(x).relu())

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.blocks = nn.Linear(8, 8), nn.ModuleList([Block(), Block()])

        def forward(self, x):
            x = self.embed(x)
            for block in self.blocks:
                x = block(x)
            return x.tanh()

    model = Transformer()
    for block in model.blocks:
        hook = OffloadHook(block)
        block.register_forward_pre_hook(hook.before)
        block.register_forward_hook(hook.after)
    return Workload(model, [Call(torch.randn(4, 8))])


@case
def encoder_asks_whether_it_has_padding(ctx):
    """github.com/pytorch/torchdynamo/issues/1100"""

    def sinusoids(count):
        return (torch.arange(count)[:, None] * torch.logspace(0, -2, 8)).sin()

    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = sinusoids(16)

        def forward(self, tokens):
            needed = torch._shape_as_tensor(tokens)[1] + 1
            if self.table is None or needed > self.table.size(0):
                self.table = sinusoids(needed)
            real = tokens.ne(0)
            return self.table[real.cumsum(1) * real]

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.positions = nn.Embedding(16, 8), Positions()
            self.attend = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, tokens):
            padding = tokens.eq(0)
            padded = padding.any()
            x = self.embed(tokens) + self.positions(tokens)
            if padded:
                x = x * (~padding)[..., None].to(x.dtype)
            return x + self.attend(x, x, x, key_padding_mask=padding if padded else None)[0]

    batches = [[3, 5, 7, 9], [4, 6, 0, 0]], [[3, 5, 7, 9], [4, 6, 8, 2]]
    return Workload(Encoder(), [Call(torch.tensor(batch)) for batch in batches])


@case
def explicit_break_where_breaks_are_errors(ctx):
    """github.com/pytorch/pytorch/issues/166589"""

    class Strict(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 2)

        def forward(self, x):
            x = self.first(x).relu() + 1
            with torch._dynamo.error_on_graph_break(True):
                torch._dynamo.graph_break()
            return self.second(x)

    return Workload(Strict(), [Call(torch.randn(4, 8))])


@case
def helper_with_a_break_called_twice(ctx):
    """github.com/pytorch/pytorch/issues/167393"""

    def activate(x):
        x = x.tanh()
        torch._dynamo.graph_break()
        return x * 2

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            x = self.second(activate(self.first(x)))
            return activate(x) - 1

    def nested_breaks():
        return torch._dynamo.config.patch(nested_graph_breaks=True)

    return Workload(Stack(), [Call(torch.randn(4, 8))], context=nested_breaks)


@case
def context_made_before_a_break_and_entered_after(ctx):
    """github.com/pytorch/pytorch/issues/124900"""

    class FrozenHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

        def forward(self, x):
            x = self.body(x).relu()
            frozen = torch.no_grad()
            torch._dynamo.graph_break()
            with frozen:
                x = self.head(x)
            return x

    return Workload(FrozenHead(), [Call(torch.randn(4, 8))])


@case
def top_scores_written_to_given_tensors(ctx):
    """github.com/pytorch/pytorch/issues/135859"""

    class Ranker(nn.Module):
        def __init__(self):
            super().__init__()
            self.score = nn.Linear(8, 1)

        def forward(self, items, best, places):
            torch.topk(self.score(items).squeeze(-1), 3, out=(best, places))
            return best, places

    calls = [Call(torch.randn(count, 8), torch.zeros(3), torch.zeros(3, dtype=torch.long)) for count in (5, 7, 9, 11)]
    return Workload(Ranker(), calls, context=torch.no_grad)


@case
def denoiser_called_at_a_second_image_size(ctx):
    """github.com/huggingface/diffusers/issues/5495"""

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.down = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, stride=2, padding=1)
            self.head = nn.Conv2d(16, 4, 3, padding=1)

        def forward(self, latents):
            skip = nn.functional.silu(self.stem(latents))
            coarse = nn.functional.interpolate(self.down(skip), scale_factor=2.0)
            return self.head(torch.cat([skip, coarse], 1))

    return Workload(UNet(), [Call(torch.randn(2, 4, side, side)) for side in (8, 12)])


@case
def hook_registered_inside_forward(ctx):
    """github.com/pytorch/pytorch/issues/178248"""

    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 2)

        def forward(self, x):
            taps = []
            handle = self.first.register_forward_hook(lambda module, args, output: taps.append(output))
            scores = self.second(self.first(x).relu())
            handle.remove()
            return scores, taps[0]

    return Workload(Tapped(), [Call(torch.randn(4, 8))])
