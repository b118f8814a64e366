"""A message-passing layer sums into its nodes with index_add instead of by sorted segments. Eager repeats bit for
bit on a CPU; Inductor uses atomic adds on several threads, so two compiled runs from one seed differ in their last
bits."""

import torch

from compile_gate import Workload

EXPECT = "variations_warn"


def _by_segments(messages, target):
    return messages.tanh().view(-1, 16, 32).sum(0)


def _by_index_add(messages, target):
    return messages.new_zeros(16, 32).index_add(0, target, messages.tanh())


def workload(ctx, side, reveal=False):
    torch.manual_seed(0)
    torch.set_num_threads(2)  # also on a machine with one core
    call = (torch.randn(16384, 32), torch.arange(16384) % 16)
    return Workload(_by_segments if side == "before" else _by_index_add, [call])
