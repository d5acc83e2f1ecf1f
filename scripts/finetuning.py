"""Fine-tuning ResNet-20 on CIFAR-10: beside two peers at 2× fewer MACs, and beside a bare loop.

python scripts/finetuning.py peers | throughput --data FOLDER --weights ADAPTED [--seconds 60]
"""

import argparse
import copy
import itertools
import math
import time

import tltorch
import torch
import torch_pruning
from common import header, images, in_memory, pretrained, row, timed
from torch import nn
from torch.utils.data import DataLoader, Subset

import tcompress
from tcompress.augment import augmented
from tcompress.batches import Batch
from tcompress.surgery import count_macs

BATCH, EXAMPLE = 64, torch.zeros(1, 3, 32, 32)


def macs(model):
    return count_macs(model, Batch((EXAMPLE,), {}))


def bare_loop(model, data, rate, finished):
    """AdamW on a cosine schedule; `finished(step)` is the share of the run that is done."""
    model.train().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(data, BATCH, shuffle=True, drop_last=True)))
    for step, (x, labels) in enumerate(batches):
        if (done := finished(step)) >= 1:
            break
        optimiser.param_groups[0]["lr"] = rate * min(1, 20 * done + 0.01) * (1 + math.cos(math.pi * done)) / 2
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(augmented(x).to(memory_format=torch.channels_last)), labels).backward()
        optimiser.step()
    return model.eval()


def trained_for(seconds, model, data, rate):
    start = time.perf_counter()
    return bare_loop(copy.deepcopy(model), data, rate, lambda _: (time.perf_counter() - start) / seconds)


def blocks(model):
    return [block for layer in (model.layer1, model.layer2, model.layer3) for block in layer]


def tensorly_torch(model, share):
    for block, name in itertools.product(blocks(model), ("conv1", "conv2")):
        conv = getattr(block, name)
        ranks = [max(1, round(share * size)) for size in conv.weight.shape[:2]] + [3, 3]
        setattr(
            block,
            name,
            tltorch.FactorizedConv.from_conv(conv, ranks, "factorized", "tucker", fixed_rank_modes="spatial"),
        )
    return model


def pruned(model, share):
    """The channels inside each block: the padded shortcuts fix the others."""
    fixed = [model.conv1, model.linear, *(block.conv2 for block in blocks(model))]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(model, EXAMPLE, importance, pruning_ratio=1 - share, ignored_layers=fixed).step()
    return model


def peers(original, train, test, seconds):
    header("tool", "× MACs", "learning rate", "seconds", "top-1 lost")
    before, choosing = tcompress.evaluate(original, test).top1, Subset(train, range(0, len(train), 25))
    for name, shrink in (("TensorLy-Torch", tensorly_torch), ("Torch-Pruning", pruned)):
        smaller = (shrink(copy.deepcopy(original), share / 100) for share in range(66, 0, -2))
        model = next(each for each in smaller if macs(original) / macs(each) >= 1.95)
        tuned = {rate: trained_for(seconds, model, train, rate) for rate in (1e-3, 3e-3, 1e-2)}
        rate = max(tuned, key=lambda rate: tcompress.evaluate(tuned[rate], choosing).top1)
        row(
            name,
            macs(original) / macs(model),
            f"{rate:g}",
            seconds,
            before - tcompress.evaluate(tuned[rate], test).top1,
        )
    model, order = tcompress.compress(original, macs=2, data=train).model, torch.randperm(len(train)).tolist()
    pace, _ = timed(lambda: tcompress.finetune(copy.deepcopy(model), Subset(train, order[:2000]), original, epochs=1))
    part = Subset(train, order[: int(2000 * seconds / pace)])
    taken, _ = timed(lambda: tcompress.finetune(model, part, original, epochs=1))
    row(
        "tcompress",
        macs(original) / macs(model),
        "default",
        round(taken),
        before - tcompress.evaluate(model, test).top1,
    )


def throughput(model, train):
    header("bare loop, samples/s", "tcompress, samples/s", "ratio")
    part, steps, bare, ours = Subset(train, range(0, len(train), 20)), 37, [], []
    for _ in range(3):
        bare.append(timed(lambda: bare_loop(copy.deepcopy(model), part, 1e-3, lambda step: step / steps))[0])
        ours.append(tcompress.finetune(copy.deepcopy(model), part, epochs=1)[-1]["seconds"])
    row(steps * BATCH / min(bare), steps * BATCH / min(ours), min(bare) / min(ours))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=["peers", "throughput"])
    parser.add_argument("--data", required=True)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--seconds", type=int, default=60)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = pretrained("resnet20", arguments.weights)
    train, test = (in_memory(images(arguments.data, model, split, 10)) for split in ("train", "val"))
    if "throughput" in arguments.tables:
        throughput(model, train)
    if "peers" in arguments.tables:
        peers(model, train, test, arguments.seconds)
