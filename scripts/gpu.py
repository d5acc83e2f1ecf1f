"""Solvers, compression and training on a device, with random weights and inputs.

python scripts/gpu.py [--device cuda] [--model resnet50] [--samples 512]
"""

import argparse

import torch
from common import header, pretrained, row, timed
from torch.utils.data import TensorDataset

import tcompress
from tcompress import algebra

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--samples", type=int, default=512)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    kernel, x = torch.randn(512, 512, 3, 3, device=arguments.device), torch.randn(arguments.samples, 3, 224, 224)
    model = pretrained(arguments.model, "random").to(arguments.device)
    header("work", "seconds")
    # Reading a solver's error waits for the device.
    row("CP, rank 512, 20 sweeps", timed(lambda: algebra.cp_als(kernel, 512, 20).error)[0])
    row("Tucker-2, ranks 192", timed(lambda: algebra.hooi(kernel, 192, (0, 1), max_iter=10).error)[0])
    seconds, result = timed(lambda: tcompress.compress(model, macs=2, data=x))
    row(f"compress with {len(x)} samples", seconds)
    history = tcompress.finetune(
        result.model, TensorDataset(x), teacher=model, epochs=2, batch_size=min(64, len(x) // 2)
    )
    row("one epoch of distillation on them", history[-1]["seconds"])
