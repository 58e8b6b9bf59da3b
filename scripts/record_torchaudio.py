"""Records torchaudio's transducer loss and gradients for the tests, whose PyTorch cannot load it.

Run it in the peers' environment: `.venv-peers/bin/python scripts/record_torchaudio.py`.
"""

from pathlib import Path

import torch
import torchaudio
from safetensors.torch import save_file

OUT = Path(__file__).parent.parent / "tests" / "data" / "torchaudio_transducer.safetensors"


def main() -> None:
    torch.manual_seed(0)
    shapes = {"encoded": (3, 40, 12), "predicted": (3, 13, 12), "weight": (20, 12), "bias": (20,)}
    inputs = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    integers = {
        "targets": torch.randint(1, 20, (3, 12), dtype=torch.int32),
        "frames": torch.tensor([40, 9, 25], dtype=torch.int32),
        "target_lengths": torch.tensor([7, 12, 1], dtype=torch.int32),
    }
    hidden = torch.tanh(inputs["encoded"][:, :, None] + inputs["predicted"][:, None])
    logits = hidden @ inputs["weight"].T + inputs["bias"]
    losses = torchaudio.functional.rnnt_loss(logits, *integers.values(), blank=0, reduction="none")
    losses.sum().backward()
    gradients = {f"{name}.grad": tensor.grad for name, tensor in inputs.items()}
    save_file(
        {**inputs, **integers, **gradients, "losses": losses}, OUT, {"torchaudio": torchaudio.__version__}
    )


if __name__ == "__main__":
    main()
