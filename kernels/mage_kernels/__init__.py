"""Tensor operations for training on a token tree, each as a plain torch reference and its kernels.

Nothing is exported: these modules are private to mage_fast and may change.
"""
