"""Triton kernels and their launchers. Imported only by the `triton` back end.

They take fp32, fp16 or bf16 and sum in fp32. Shapes of a model are compile-time constants, and token
counts never are, so that nothing recompiles during a run.
"""
