import numpy as np
import pytest
import torch
from torchmetrics import functional as reference

from sitta_sdk.evaluation.metrics import REPLICATES, VOID, Counts, Tally, error_reduction


def tally_of(pairs, count, replicates=0, groups=None, **options):
    tally = Tally(replicates)
    for index, (mask, label) in enumerate(pairs):
        counts = Counts.of(torch.as_tensor(mask), torch.as_tensor(label), count, **options)
        tally.add(counts, groups[index] if groups else index)
    return tally


def test_a_case_worked_by_hand():
    # IoUs: 1/2 and 2/3 in the first image; 3/4 for class 0 and 0 for class 2 in the second.
    pairs = [([0, 0, 1, 1, 3], [0, 1, 1, 1, VOID]), ([0, 0, 0, 2], [0, 0, 0, 0])]
    metrics = tally_of(pairs, 4).metrics()
    assert metrics.miou_image == pytest.approx(100 * (7 / 12 + 3 / 8) / 2)
    assert metrics.miou_class == pytest.approx(100 * (5 / 8 + 2 / 3 + 0) / 3)
    assert metrics.iou_by_class == pytest.approx([200 / 3, 200 / 3, 0, np.nan], nan_ok=True)
    assert metrics.miou == pytest.approx(400 / 9)
    assert (metrics.dice, metrics.foreground_dice) == pytest.approx((160 / 3, 40))
    assert metrics.accuracy == 75
    official = tally_of(pairs, 4, count_void_predictions=True).metrics()
    assert official.miou_image == pytest.approx(100 * (7 / 18 + 3 / 8) / 2)
    assert tally_of(pairs, 4, classes=[1]).metrics().miou_image == pytest.approx(200 / 3)


def test_multiclass_agrees_with_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    masks = torch.randint(5, (4, 9, 9), generator=generator)
    labels = torch.randint(VOID, 5, (4, 9, 9), generator=generator)
    metrics = tally_of(zip(masks, labels, strict=True), 5).metrics()
    options = {"task": "multiclass", "num_classes": 5, "ignore_index": VOID}
    per_image = [
        reference.jaccard_index(*pair, **options) for pair in zip(masks, labels, strict=True)
    ]
    expected = [
        reference.jaccard_index(masks, labels, **options),
        reference.f1_score(masks, labels, average="macro", **options),
        reference.accuracy(masks, labels, **options),
        torch.stack(per_image).mean(),
    ]
    found = [metrics.miou, metrics.dice, metrics.accuracy, metrics.miou_image]
    assert found == pytest.approx([100 * float(value) for value in expected])


@pytest.mark.parametrize("channels", [1, 3])
def test_multilabel_agrees_with_torchmetrics(channels):
    generator = torch.Generator().manual_seed(0)
    masks = torch.rand(4, channels, 9, 9, generator=generator) > 0.5
    labels = torch.randint(VOID, 2, masks.shape, generator=generator)
    metrics = tally_of(zip(masks, labels, strict=True), channels).metrics(multilabel=True)
    for found, measure in (
        (metrics.miou, reference.jaccard_index),
        (metrics.foreground_dice, reference.f1_score),
        (metrics.accuracy, reference.accuracy),
    ):
        each = [
            measure(masks[:, c], labels[:, c], "binary", ignore_index=VOID) for c in range(channels)
        ]
        assert found == pytest.approx(100 * np.mean(each), rel=0.002)


def test_an_image_with_nothing_to_judge_is_skipped():
    assert tally_of([([1, 1], [1, 1]), ([0, 1], [VOID, VOID])], 2).metrics().miou_image == 100


def test_error_reduction_is_as_in_the_paper():
    assert error_reduction(55.01, 58.29) == pytest.approx(7.3, abs=0.01)


def test_the_interval_is_paired_and_as_wide_as_theory_says():
    random = np.random.default_rng(0)
    before = random.integers(10, 80, 200)
    after = before + random.integers(0, 10, 200)

    def tally(scores, groups=None):
        pairs = [((np.arange(100) < score)[None], np.ones((1, 100), int)) for score in scores]
        return tally_of(pairs, 1, REPLICATES, groups)

    gain = tally(after).gain_over(tally(before))["miou_image"]
    assert gain.value == pytest.approx(np.mean(after - before))
    assert gain.high - gain.low == pytest.approx(3.92 * np.std(after - before) / 200**0.5, rel=0.1)

    groups = list(range(200)) * 2
    twice = tally(np.tile(after, 2), groups).gain_over(tally(np.tile(before, 2), groups))
    assert twice["miou_image"].low == pytest.approx(gain.low)
