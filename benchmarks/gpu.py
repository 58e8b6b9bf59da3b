"""Legato on one NVIDIA GPU, with no corpus and no network: the kernels, every family, the transducer loss.

Without a GPU it runs the same steps at a small size, which shows only that they work.
"""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks import gpu_families, joint
from benchmarks.common import announce, print_table, scratch
from benchmarks.gpu_families import CASES, Case
from legato.distributed.devices import device_for, device_name
from legato.ops import ctc, lattice, relative, transducer
from legato.ops.gate import TOLERANCE

PUBLISHED = "Published for an H100, in clips per second: Flash RNN-T 4,226 (3.0 GiB), Apex 3,395, NeMo 1,412."
SMALL = {
    "conformer-ctc": Case("conformer-ctc-tiny", 10, 4, {"model.text.tokenizer": "characters"}, longest=4)
}


def check_kernels(device: torch.device) -> bool:
    trials = [(ctc, torch.float32, ()), (lattice, torch.float32, ())]
    for half in [torch.bfloat16, torch.float16] if torch.cuda.get_device_capability(device)[0] >= 8 else []:
        trials += [(relative, half, (4, 36)), (transducer, half, (1024, 640, "tanh"))]
    errors = [
        (module.GATE, dtype, module.GATE.difference(device, dtype, *sizes)) for module, dtype, sizes in trials
    ]
    rows = [
        [gate.name, str(dtype), f"{error:.1e}", f"{TOLERANCE[dtype]:.0e}"] for gate, dtype, error in errors
    ]
    print_table(["Kernel", "Type", "Differs from its twin by", "Allowed"], rows)
    return all(error <= TOLERANCE[dtype] for _, dtype, error in errors)


def time_families(names: list[str], folder: Path, gpu: bool) -> None:
    for name, case in (CASES if gpu else SMALL).items():
        if name in names:
            print_table(gpu_families.HEADER, gpu_families.compare(name, case, folder, 1000 if gpu else 16))


def time_loss(device: torch.device) -> None:
    gpu, generator = device.type == "cuda", torch.Generator().manual_seed(0)
    clips, width, classes = (128, 640, 1024) if gpu else (2, 32, 16)
    frames, labels = (torch.randint(*span, (clips,), generator=generator) for span in ((227, 245), (40, 97)))
    problem = joint.Problem(frames, labels, width, classes, device, torch.float16 if gpu else torch.float32)
    print(f"{clips} clips of 227 to 244 frames and 40 to 96 tokens, width {width}, {classes} classes\n")
    print_table(joint.HEADER, joint.compare(problem, 9 if gpu else 1))
    if gpu:
        print(PUBLISHED)


def main() -> None:
    parser = argparse.ArgumentParser()
    parts = ["kernels", *CASES, "loss"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen, device = parser.parse_args().only, device_for()
    gpu = device.type == "cuda"
    announce(
        f"On {device_name(device)}" + ("" if gpu else ", at a small size: these figures mean nothing"),
        "torch",
    )
    if gpu and "kernels" in chosen and not check_kernels(device):
        sys.exit("A kernel differs from its twin.")
    with scratch() as folder:
        time_families(chosen, folder, gpu)
    if "loss" in chosen:
        time_loss(device)


if __name__ == "__main__":
    main()
