"""One layer's attention over a group's tree from `episodes`, forward and backward."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.costs import attention_flops, whole_tree
from bench.race import OURS, Work, kernel
from mage_kernels.selection import why_absent
from mage_kernels.self_check import Workload
from mage_kernels.tree_attention import tree_attention
from mage_kernels.tree_layout import TreeLayout
from mage_kernels.varlen import LIBRARIES


def test_tree_attention(race, setting):
    depths = whole_tree(replace(setting.workload("episodes"), groups=1).made_up_rows()).depths
    tokens, shape, layout = len(depths), setting.attention, TreeLayout.from_depths(depths, setting.device)
    inputs = [
        setting.normal(tokens, heads, shape.key_dim).requires_grad_()
        for heads in (shape.heads, *[shape.key_heads] * 2)
    ]
    by_head, upstream = [x.transpose(0, 1)[None] for x in inputs], torch.randn_like(inputs[0])
    index, subtree_end = torch.arange(tokens, device=setting.device), layout.subtree_end.clone()

    def sees(batch, head, query, key):
        return (key <= query) & (query < subtree_end[key])

    def on(backend):
        layout.plans.clear()
        return torch.autograd.grad(tree_attention(*inputs, layout, shape.scoring, backend), inputs, upstream)

    def backward(out):
        return torch.autograd.grad(out[0].transpose(0, 1), inputs, upstream)

    mask = sees(0, 0, index[:, None], index)  # not timed, as a model builds it once for all its layers

    def sdpa():
        query, key, value = by_head
        if setting.on_gpu:  # there, a mask with shared heads would take the slowest of its kernels
            key, value = (x.repeat_interleave(shape.heads // shape.key_heads, 1) for x in (key, value))
        return backward(
            F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=not setting.on_gpu)
        )

    compiled_mask, compiled_flex = torch.compile(create_block_mask), torch.compile(flex_attention)

    def flex():
        mask = compiled_mask(sees, None, None, tokens, tokens, device=setting.device)
        return backward(compiled_flex(*by_head, block_mask=mask, enable_gqa=True))

    machine = Workload(setting.device, setting.dtype)
    contenders = [
        kernel(OURS, lambda: on(setting.kernels.tree_attention)),
        kernel("masked SDPA", sdpa, setting.why_torch_crawls),
        kernel("compiled FlexAttention", flex, None if setting.on_gpu else "no backward pass on a CPU"),
        *(
            kernel(f"our plan on {name}", lambda name=name: on(name), why_absent(name, machine))
            for name in LIBRARIES
        ),
    ]
    race("tree attention", contenders, Work(tokens, 3 * attention_flops(setting, depths)))
