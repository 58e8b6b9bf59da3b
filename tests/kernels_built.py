"""Builds each kernel for three generations of GPU, as its trial launches it. test_kernels.py runs this."""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from legato.ops import ctc, lattice, relative, transducer
from legato.ops.gate import forcing

TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # 80 stands for the smaller 86 and 89 too


def build(kernel, arguments, constants, generation):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    kinds = [f"*{TYPES.get(one.dtype, 'i64')}" if torch.is_tensor(one) else "i32" for one in arguments]
    signature = dict(zip(kernel.arg_names, kinds, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n, one in enumerate(arguments) if torch.is_tensor(one)}
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", generation, 32), options=options)


@pytest.mark.parametrize("generation", SHARED_BYTES)
@pytest.mark.parametrize(
    ("module", "sizes"), [(ctc, ()), (lattice, ()), (relative, (4, 12)), (transducer, (1024, 320, "tanh"))]
)
def test_a_kernel_builds_and_fits_in_shared_memory(monkeypatch, module, sizes, generation):
    built = []

    def launch(kernel, _grid, *arguments, **constants):
        built.append(build(kernel, arguments, constants, generation))

    for name in "attention", "ctc", "joint", "lattice":
        monkeypatch.setattr(f"legato.ops.kernels.{name}.launch", launch)
    half = torch.float16 if generation == 75 else torch.bfloat16
    with forcing(True):
        module._trial(torch.device("cpu"), half if sizes else torch.float32, *sizes)
    assert built and all(
        one.asm["cubin"] and one.metadata.shared <= SHARED_BYTES[generation] for one in built
    )
