"""Every stage follows `device`. These need a CUDA GPU."""

import pytest
import torch
from nets import dataset, pictures, relative, same_weights, small, trained

import tcompress
from tcompress import algebra

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("solver", [algebra.cp_als, algebra.hosvd, algebra.hooi, algebra.tt_svd])
def test_solvers_agree_with_the_cpu(solver):
    tensor = torch.randn(12, 10, 3, 3)
    found = solver(tensor.cuda(), 14)
    assert found.to_tensor().is_cuda
    assert found.error == pytest.approx(solver(tensor, 14).error, abs=0.02)


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("method", ["auto", "cp", "tucker", "tt", "svd", "spatial"])
def test_compression_returns_the_model_to_its_own_device(method, home):
    model, images = trained().to(home), pictures(160)[0]
    result = tcompress.compress(model, method, macs=2, data=images, eval_data=dataset("val"), device="cuda")
    assert {each.device.type for each in result.model.parameters()} == {home}
    assert relative(result.model(images.to(home)), model(images.to(home))) < 0.2


def test_mixed_precision_training_then_save_and_export():
    model = tcompress.compress(trained(), params=12).model.cuda()
    history = tcompress.finetune(model, dataset(), teacher=trained(), batch_size=16)
    assert history[-1]["loss"] < history[0]["loss"]
    tcompress.save(model, "out")
    tcompress.export(model, "net.pt2", pictures(1)[0].cuda())
    assert same_weights(tcompress.load("out", model=small()), model.cpu())
