import json
import os
import shutil
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from toys import Toy, images, labelled, photo, wrapped

from sitta_sdk import IoUEstimator, MaskRefiner, TTASegmenter
from sitta_sdk.bundled import bundled_models
from sitta_sdk.heads.convert import convert_checkpoint

HUB = Path(__file__).parents[1] / "hub"


@pytest.fixture(scope="module")
def refiner():
    return MaskRefiner.from_pretrained("refiner-universal").requires_grad_(False)


@pytest.fixture(scope="module")
def estimator():
    return IoUEstimator.from_pretrained("diou-universal").requires_grad_(False)


def probabilities(classes, size=(37, 50), batch=2):
    logits = 3 * images(batch, classes, size)
    return logits.sigmoid() if classes == 1 else logits.softmax(1)


@pytest.mark.parametrize("classes", [1, 2, 21, 200])
@pytest.mark.parametrize("size", [(37, 50), (1, 3)])
def test_universal_heads_take_any_class_count_and_size(refiner, estimator, classes, size):
    maps = probabilities(classes, size)
    refined, scores = refiner(maps), estimator(maps)
    assert refined.shape == maps.shape and refined.isfinite().all()
    assert scores.shape == (2,) and ((scores >= 0) & (scores <= 1)).all()
    torch.testing.assert_close(refiner(maps[1:]), refined[1:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("hard", [False, True])
def test_permuting_the_classes_permutes_the_output(refiner, estimator, classes, hard):
    maps = probabilities(classes)
    if hard:
        # Absent classes then tie exactly, as do stripes of equal width.
        stripes = (torch.arange(50) // 2).clamp_max(classes - 2).expand(2, 37, 50)
        maps = torch.nn.functional.one_hot(stripes, classes).movedim(-1, 1).float()
    order = torch.randperm(classes, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(refiner(maps[:, order]), refiner(maps)[:, order], atol=1e-3, rtol=0)
    torch.testing.assert_close(estimator(maps[:, order]), estimator(maps), atol=1e-4, rtol=0)


def test_the_shipped_heads_have_learnt(refiner, estimator):
    truth = torch.zeros(1, 128, 128, dtype=torch.long)
    truth[:, 30:100, 20:90] = 1
    clean = 6 * torch.nn.functional.one_hot(truth, 5).movedim(-1, 1).float()
    blotches = torch.randn(1, 5, 20, 20, generator=torch.Generator().manual_seed(0))
    noisy = (
        clean / 2 + 1.6 * torch.nn.functional.interpolate(blotches, 128, mode="bilinear")
    ).softmax(1)
    wrong_before, wrong_after = (
        (each.argmax(1) != truth).sum() for each in (noisy, refiner(noisy))
    )
    assert wrong_after < wrong_before / 2
    assert estimator(clean.softmax(1)) > estimator(noisy) + 0.2


@pytest.mark.parametrize(("kind", "name"), [(MaskRefiner, "refiner"), (IoUEstimator, "diou")])
def test_the_papers_heads_take_any_size_but_one_class_count(kind, name):
    head = kind.from_pretrained(HUB / f"{name}-camvid")
    assert head(probabilities(11)).shape == ((2, 11, 37, 50) if name == "refiner" else (2,))
    with pytest.raises(ValueError, match=r"for 11 classes.*has 4"):
        TTASegmenter(Toy(), "ref" if name == "refiner" else "diou", head=head)(images())


def test_the_hub_folder_is_within_its_limits():
    sizes = {path.parent.name: path.stat().st_size for path in HUB.glob("*/model.safetensors")}
    assert sum(sizes.values()) < 60e6
    assert max(sizes["refiner-universal"], sizes["diou-universal"]) < 4e6


@pytest.mark.parametrize("method", ["ref", "diou"])
def test_a_users_head_is_untouched_and_saved_with_the_settings(tmp_path, method):
    head = (MaskRefiner if method == "ref" else IoUEstimator)(4).train()
    before, state = {k: v.clone() for k, v in head.state_dict().items()}, torch.get_rng_state()
    segmenter = wrapped(method, head=head, steps=1)
    segmenter.save_settings(tmp_path / "a")
    loaded = TTASegmenter.from_settings(Toy(), (tmp_path / "a").rename(tmp_path / "moved"))
    assert torch.equal(loaded.predict(photo()).logits, segmenter.predict(photo()).logits)
    assert head.training and all(p.requires_grad and p.grad is None for p in head.parameters())
    assert all(torch.equal(before[name], value) for name, value in head.state_dict().items())
    assert torch.equal(torch.get_rng_state(), state)
    assert list(segmenter.state_dict()) == list(Toy().state_dict())


def truncate(folder):
    os.truncate(folder / "model.safetensors", 1000)


def configure(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncate, "truncated"),
        (configure(format_version=99), "format version 99.*Upgrade"),
        (configure(classes=3), "does not fit"),
        (configure(head="estimator"), "kind 'estimator'"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled"),
        (shutil.rmtree, "There is no folder.*refiner-universal"),
    ],
)
def test_faulty_folders_are_refused(tmp_path, monkeypatch, spoil, message):
    monkeypatch.chdir(tmp_path)
    spoil(shutil.copytree(bundled_models()["refiner-universal"], tmp_path / "runs/head"))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        MaskRefiner.from_pretrained("runs/head")


@pytest.mark.parametrize(
    ("classes", "as_released"),
    [(1, [0.561497, 0.702239]), (4, [0.563985, 0.665182]), (21, [0.150087, 0.281972])],
)
def test_an_estimator_of_format_1_scores_as_it_did(tmp_path, classes, as_released):
    logits = 3 * images(2, classes, (64, 80))
    maps = logits.sigmoid() if classes == 1 else logits.softmax(1)
    opened = IoUEstimator.from_pretrained(Path(__file__).parent / "stored/estimator-format-1")
    opened.save_pretrained(tmp_path)
    for head in (opened, IoUEstimator.from_pretrained(tmp_path)):
        assert head(maps).tolist() == pytest.approx(as_released, abs=1e-5)


def test_logits_and_the_wrong_head_are_refused(refiner):
    with pytest.raises(ValueError, match="not logits"):
        refiner(images())
    with pytest.raises(ValueError, match="of class IoUEstimator"):
        wrapped("diou", head=refiner)


def test_the_authors_checkpoints_convert(tmp_path):
    def converted(network, prefix, **unused):
        weights = {prefix + key: value for key, value in network.eval().state_dict().items()}
        torch.save({"model_seg": weights | unused, "epoch": 3}, tmp_path / "checkpoint.pth")
        head = convert_checkpoint(tmp_path / "checkpoint.pth")
        head.save_pretrained(tmp_path / prefix[:-1])
        return type(head).from_pretrained(tmp_path / prefix[:-1])

    maps = probabilities(4, (32, 64))
    unet = smp.Unet("efficientnet-b0", encoder_weights=None, in_channels=4, classes=4)
    torch.testing.assert_close(converted(unet, "autoenc.")(maps), unet(maps))

    backbone = timm.create_model("efficientnet_b0", in_chans=4, num_classes=1)
    estimator = converted(backbone, "backbone.", **{"fc1.weight": torch.ones(1)})
    torch.testing.assert_close(estimator.loss(maps), backbone(maps)[:, 0].sigmoid())
    assert not wrapped("diou", head=estimator, steps=1).predict(labelled()[0][0]).reports[0].fault
    with pytest.raises(ValueError, match='serves method="diou" only'):
        estimator(maps)

    torch.save({"model_seg": Toy()}, tmp_path / "code.pth")
    with pytest.raises(ValueError, match="not loaded"):
        convert_checkpoint(tmp_path / "code.pth")
