"""CPU kernels whose machine code is generated for each shape, when a program first needs it.

`ir` writes LLVM's assembly language, `runtime` compiles it, and `ffi` describes how XLA calls it.
"""

from onchip.ops.fused.convolution import Plan, conv

__all__ = ["Plan", "conv"]
