"""Tensor operations for training on a token tree, each as a plain torch reference and its kernels.

The names below are public, and docs/python.md describes them. The modules are private and may change.
"""

from mage_kernels.standalone import attend_over_tree, fused_logprobs, fused_policy_loss, normalise_by_group
from mage_kernels.tree_layout import TreeLayout

__all__ = ["TreeLayout", "attend_over_tree", "fused_logprobs", "fused_policy_loss", "normalise_by_group"]
