"""The Triton kernels without a GPU. Triton picks its mode on import, so each mode has its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from legato.ops.gate import Gate

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("module", "interpret"), [("interpreted", "1"), ("built", "0")])
def test_kernels(module, interpret):
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        Path(__file__).parent / f"kernels_{module}.py",
    ]
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


def gate(kernel, calls):
    def trial(*_):
        calls.append(Gate.forced)
        return [kernel() if Gate.forced else torch.ones(3)]

    return Gate("sums", trial)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (lambda: torch.ones(3) + 1e-5, None),
        (lambda: torch.ones(3) * 1.1, "differs from plain PyTorch by 1.0e-01"),
        (lambda: torch.ones(3) * torch.nan, "differs from plain PyTorch by nan"),
        (lambda: 1 / 0, "failed to build (ZeroDivisionError"),
    ],
)
def test_a_kernel_is_checked_once_and_gives_way_with_one_warning(logged, kernel, warning):
    pytest.importorskip("triton")
    sums = gate(kernel, calls := [])
    assert [sums.opens(GPU, torch.float32) for _ in range(3)] == [warning is None] * 3
    assert calls.count(True) == 1 and Gate.forced is None
    assert logged.text.count("The kernel for sums is not used") == (warning is not None)
    assert warning is None or warning in logged.text
