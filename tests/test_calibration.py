"""Data makes results better, and never worse."""

import pytest
import torch
from nets import params, pictures, relative, same_weights, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tcompress import TCompressError, compress, evaluate
from tcompress.batches import Batch, Reader
from tcompress.calibration import measure_metrics, measured_errors
from tcompress.calibration.moments import Moments
from tcompress.outputs import Distance
from tcompress.pipeline import fitting
from tcompress.pipeline.search import drop_bound
from tcompress.repair.lockstep import Pass, pausing
from tcompress.surgery import Tail, find_sites

IMAGES, LABELS = pictures(192)
UNSEEN = TensorDataset(*pictures(400, 7))


def kl(**settings):
    return compress(trained(), macs=5, eval_data=UNSEEN, **settings).report.decomposed.kl


@pytest.mark.parametrize("method", ["auto", "cp", "tucker", "tt", "svd", "spatial"])
def test_data_brings_every_method_closer(method):
    assert kl(method=method, data=IMAGES) < 0.5 * kl(method=method)


@pytest.mark.parametrize("count", [1, 4, 16])
def test_a_few_samples_do_no_harm(count):
    assert kl(data=IMAGES[:count]) <= kl()


def test_each_stage_helps():
    usual, high = (compress(trained(), macs=8, data=IMAGES, effort=each).report.stages for each in ("default", "high"))
    assert usual["calibrated fit"] > usual["repair"] > high["repair"]


def test_a_stage_that_hurts_is_dropped(monkeypatch):
    def ruin(original, model, *rest):
        model[5].conv.parts[0].weight.mul_(9)

    results = []
    for repair in (ruin, lambda *given: None):
        monkeypatch.setattr(fitting, "repair_in_order", repair)
        results.append(compress(trained(), macs=3, data=IMAGES).model)
    assert same_weights(*results)


def test_evaluation_data_and_labels_change_nothing():
    with_both = compress(trained(), macs=3, data=[(IMAGES, LABELS)], eval_data=UNSEEN)
    assert same_weights(with_both.model, compress(trained(), macs=3, data=[IMAGES]).model)
    assert with_both.report.decomposed.accuracy == evaluate(with_both.model, UNSEEN)


@pytest.mark.parametrize(
    "data",
    [
        IMAGES[:20].numpy(),
        (IMAGES[:20], LABELS[:20]),
        TensorDataset(IMAGES[:20], LABELS[:20]),
        DataLoader(TensorDataset(IMAGES[:20]), 3),
        [{"image": part, "label": LABELS[:10], "path": ["x"] * 10} for part in IMAGES[:20].split(10)],
        (part for part in IMAGES[:20].split(1)),
    ],
)
def test_every_form_of_data_gives_the_same_samples(data):
    batches = Reader(trained()).sample(data, 100, 8)
    assert torch.equal(
        torch.cat([batch.args[0] for batch in batches]).sum((1, 2, 3)).sort()[0], IMAGES[:20].sum((1, 2, 3)).sort()[0]
    )


def test_endless_data_is_read_only_as_far_as_needed():
    assert sum(map(len, Reader(trained()).sample(iter(lambda: IMAGES[:8], None), 64, 8))) == 64


@pytest.mark.parametrize("count", [5, 4000])
def test_moments_are_positive_and_approach_the_covariance(count):
    rows, moments = torch.randn(1, count, 6) @ torch.randn(6, 6) + 1000, Moments()
    for piece in rows.split(50, 1):
        moments.add(piece)
    root = moments.estimate(True, 0.001).weighting().whiten(torch.eye(6)[None])[0]
    assert torch.linalg.eigvalsh(root.T @ root).min() > 0
    assert relative(root.T @ root, rows[0].T.cov()) < (0.02 if count > 5 else 1.5)


def test_estimates_match_the_measured_change_of_the_output():
    model, batches = trained().requires_grad_(False), [Batch((part,), {}) for part in pictures(1024)[0].split(32)]
    sites = [site for site in find_sites(model, batches[0])[0] if site.name == "8"]
    distance, images = Distance(model(IMAGES)), pictures(1024)[0]
    metric = measure_metrics(model, sites, batches, distance.random_slope, 32)["8"]
    changed, noise = trained().requires_grad_(False), 0.003 * torch.randn(48, 128)
    changed[8].weight += noise
    changed[8].bias -= noise @ metric.mean[0]
    real = float(distance(changed(images), model(images)))
    assert metric.energy(noise[None]) == pytest.approx(real, rel=0.5)
    assert measured_errors(model, sites, {"8": changed[8]}, batches, distance.random_slope)["8"] == pytest.approx(
        real, rel=0.3
    )


def test_tails_are_found():
    tails = {site.name: site.tail for site in find_sites(trained(), Batch((IMAGES[:1],), {}))[0]}
    assert tails["5.conv"] == Tail("5.norm", True, ("5.conv", "input"), "relu")
    assert (tails["0"], tails["10"]) == (Tail(activation="relu"), Tail())


def test_visiting_every_layer_runs_each_once():
    model, runs = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30))), []
    batch = Batch((torch.randn(2, 4),), {})
    sites, expected = find_sites(model, batch)[0], batch.run(model)
    model[0].register_forward_hook(lambda *given: runs.append(1))
    with pausing(model, sites, before=False):
        paused = Pass(model, batch)
        stops = [paused.advance(index) for index in range(30)]
        paused.close()
    assert runs == [1]
    assert torch.equal(stops[-1].tensor, expected)


def test_max_drop_holds_on_unseen_data(monkeypatch):
    monkeypatch.setitem(fitting.EFFORTS, "default", fitting.Effort(128, 10, 4, 1))
    result = compress(trained(), "svd", max_drop=3, data=TensorDataset(*pictures(800, 3)), eval_data=UNSEEN)
    assert params(trained()) / params(result.model) > 3
    assert result.report.original.accuracy.top1 - result.report.decomposed.accuracy.top1 <= 3


def test_max_drop_allows_for_sampling_error():
    assert drop_bound(torch.ones(100), torch.ones(100)) > 1
    with pytest.raises(TCompressError, match="at least 2560 labelled"):
        compress(trained(), max_drop=0.1, data=[(IMAGES, LABELS)])
    with pytest.raises(TCompressError, match="needs labelled"):
        compress(trained(), max_drop=5, data=IMAGES, eval_data=UNSEEN)


def test_a_model_near_chance_is_pointed_out():
    with pytest.warns(UserWarning, match="near chance"):
        compress(trained(), params=2, eval_data=[(IMAGES * 0, LABELS)])
