"""Calibration alone on two pretrained transformers.

python scripts/transformers_accuracy.py vit --train FOLDER --val FOLDER
python scripts/transformers_accuracy.py gpt2 [--text FILE]
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from common import header, images, pretrained, row, unlabelled

import tcompress


def vit(arguments):
    model = pretrained("hf:google/vit-base-patch16-224")
    train = unlabelled(images(arguments.train, model, "train"))
    report = tcompress.compress(model, params=1.5, data=train, eval_data=images(arguments.val, model)).report
    header("× params", "top-1 before", "top-1 after", "seconds")
    before, after = report.original, report.decomposed
    row(before.params / after.params, before.accuracy.top1, after.accuracy.top1, round(report.seconds))


@torch.no_grad()
def perplexity(model, tokens):
    return math.exp(sum(float(model(part, labels=part).loss) * len(part) for part in tokens.split(4)) / len(tokens))


@torch.no_grad()
def plain_svd(model, share):
    """Every block matrix truncated to the same share of its parameters."""
    model = copy.deepcopy(model)
    for weight in (each for each in model.transformer.h.parameters() if each.ndim == 2):
        rank, (left, values, right) = int(share * weight.numel() / sum(weight.shape)), torch.linalg.svd(weight, False)
        weight.copy_(left[:, :rank] * values[:rank] @ right[:rank])
    return model


def gpt2(arguments):
    name = "distilbert/distilgpt2"
    model, text = pretrained(f"hf:{name}"), arguments.text.read_text() if arguments.text else " ".join(topics.values())
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name)(" ".join(text.split()), verbose=False).input_ids
    )
    tokens = tokens[: len(tokens) // 128 * 128].view(-1, 128)
    # Calibration comes from the first half of the text, and scoring from its end.
    train, held_out = tokens[torch.randperm(len(tokens) // 2)[:128]], tokens[-48:]
    total, blocks = (sum(each.numel() for each in part.parameters()) for part in (model, model.transformer.h))
    result = tcompress.compress(model, params=total / (total - 0.2 * blocks), include="transformer.h", data=train)
    header("perplexity: original", "plain SVD", "tcompress", "seconds")
    row(
        *(perplexity(each, held_out) for each in (model, plain_svd(model, 0.8), result.model)),
        round(result.report.seconds),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["vit", "gpt2"])
    parser.add_argument("--train")
    parser.add_argument("--val")
    parser.add_argument("--text", type=Path, help="by default, the Python reference that ships with Python")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    {"vit": vit, "gpt2": gpt2}[arguments.model](arguments)
