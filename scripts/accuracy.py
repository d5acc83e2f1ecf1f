"""Top-1 points lost on ImageNet images, without labels or fine-tuning.

python scripts/accuracy.py TABLE --train FOLDER --val FOLDER [--models resnet18 ...] [--effort high]
"""

import argparse
import time

import torch
from common import header, images, in_memory, pretrained, row, timed, unlabelled

import tcompress
from tcompress.config import Compression
from tcompress.pipeline import Compressor

EXAMPLE = torch.zeros(1, 3, 224, 224)
METHODS = ("tucker", "cp", "tt", "svd", "spatial", "auto")
CALIBRATED = {
    "resnet18": [
        {"macs": 2},
        {"macs": 3},
        {"macs": 4},
        {"params": 4},
        {"method": "tucker", "macs": 2},
        {"method": "tt", "macs": 2},
    ],
    "resnet50": [{"macs": 2}, {"macs": 3}],
    "vgg16": [{"macs": 4, "params": 10}],
}


class Trial:
    def __init__(self, name, arguments):
        self.name, self.model, self.effort = name, pretrained(name), arguments.effort
        self.train = unlabelled(images(arguments.train, self.model, "train"))
        self.val = in_memory(images(arguments.val, self.model))
        self.original = tcompress.evaluate(self.model, self.val)

    def rows(self, data, runs, label=""):
        """The runs share one calibration, as in a sweep, so only the first one's time includes it."""
        compressor = Compressor(self.model, data, None, EXAMPLE, 0, None)
        for settings in runs:
            start = time.perf_counter()
            result = compressor.run(Compression(effort=self.effort, **settings))
            seconds = time.perf_counter() - start
            accuracy, before, after = tcompress.evaluate(result.model, self.val), *result.report.columns.values()
            row(
                self.name,
                " ".join([*(f"{key}={value}" for key, value in settings.items()), label]),
                before.params / after.params,
                before.macs / after.macs,
                self.original.top1 - accuracy.top1,
                self.original.top5 - accuracy.top5,
                round(seconds),
                ", ".join(f"{distance:.3f}" for distance in result.report.stages.values()),
            )

    def calibrated(self):
        self.rows(self.train, CALIBRATED[self.name])

    def no_budget(self):
        self.rows(None, [{"method": method} for method in METHODS])

    def few_samples(self):
        self.rows(None, [{"macs": 2}], "no data")
        self.rows(
            torch.utils.data.Subset(self.train, range(0, len(self.train), len(self.train) // 15)),
            [{"macs": 2}],
            "16 images",
        )

    def passes(self):
        data = torch.stack([self.train[at] for at in range(512)])
        fast = pretrained(self.name).to(memory_format=torch.channels_last)
        with torch.inference_mode():
            one, _ = timed(lambda: [fast(part.to(memory_format=torch.channels_last)) for part in data.split(32)])
        seconds, _ = timed(lambda: tcompress.compress(self.model, macs=2, data=data, effort=self.effort))
        print(f"{self.name}, 512 images: {seconds:.0f} s, or {seconds / one:.1f} forward passes of {one:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=["calibrated", "no_budget", "few_samples", "passes"])
    parser.add_argument("--train", required=True)
    parser.add_argument("--val", required=True)
    parser.add_argument("--models", nargs="+", default=list(CALIBRATED))
    parser.add_argument("--effort", default="default")
    arguments = parser.parse_args()
    header(
        "model", "settings", "× params", "× MACs", "top-1 lost", "top-5 lost", "seconds", "held-out distance by stage"
    )
    for name in arguments.models:
        trial = Trial(name, arguments)
        for table in arguments.tables:
            getattr(trial, table)()
