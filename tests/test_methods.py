"""The methods compute what the paper says, and the step rule and the guard hold them in check."""

import pytest
import textbook
import torch
from torch import nn
from toys import Toy, images

from sitta_sdk import Method, TTASegmenter
from sitta_sdk.engine import guard
from sitta_sdk.methods import METHODS

EXACT = {"precision": "fp32", "guard": False}
OBJECTIVES = [
    (method, loss)
    for method in textbook.OBJECTIVES
    for loss in (("iou", "ce") if "loss" in METHODS[method].defaults else (None,))
]


def drift(result):
    return guard.change(result.task, result.source.logits.flatten(2), result.logits.flatten(2))


@pytest.mark.parametrize("params", ["norm", "all", "head"])
@pytest.mark.parametrize(("method", "loss"), OBJECTIVES)
def test_matches_the_textbook_loop(method, loss, params):
    model, image = Toy(), images()
    # The estimator is steep and has kinks, so beyond the paper's rates it amplifies rounding.
    options = {
        "lr": 0.005 if method == "diou" else 0.02,
        "steps": 5,
        "params": params,
        "loss": loss,
    }
    segmenter = TTASegmenter(model, method, **options, **EXACT)
    head = getattr(segmenter.options.resolve()[0], "head", None)
    expected = textbook.adapt(model, image, method, **options, head=head)
    torch.testing.assert_close(segmenter(image), expected, atol=1e-4, rtol=0)
    control = segmenter.with_options(lr=0).adapt(image)
    assert torch.equal(control.logits, control.source.logits)
    assert (expected - control.logits).abs().max() > 3e-4


@pytest.mark.parametrize("method", ["ent", "pl"])
def test_many_classes_match_too_and_come_in_the_usual_layout(method):
    model, image = Toy(40, finish=lambda logits: (logits, 2 * logits)), images()
    expected = textbook.adapt(Toy(40), image, method, lr=0.02, steps=3)
    segmenter = TTASegmenter(model, method, lr=0.02, steps=3, select=0, **EXACT)
    (scores, other), result = segmenter(image), segmenter.adapt(image)
    for found in (scores, result.logits):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, check_stride=True)
    assert other.is_contiguous() and result.probabilities.is_contiguous()


def test_the_loss_is_taken_at_the_size_of_the_input():
    model, image = Toy(finish=nn.AvgPool2d(4)), images()
    expected = textbook.adapt(model, image, "pl", lr=0.1, steps=3)
    segmenter = TTASegmenter(model, "pl", lr=0.1, steps=3, **EXACT)
    torch.testing.assert_close(segmenter.adapt(image).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("preset", "method", "lr", "steps", "params"),
    [
        ("paper-coco", "pl", 5e-2, 8, "norm"),
        ("paper-coco", "ref", 5e-4, 5, "all"),
        ("paper-gta5", "ref", 5e-5, 9, "all"),
        ("paper-coco", "ent", 5e-4, 2, "all"),
        ("paper-coco", "augco", 5e-3, 10, "norm"),
        ("paper-gta5", "pl", 5e-5, 8, "all"),
        ("paper-gta5", "ent", 1e-2, 6, "norm"),
        ("paper-gta5", "augco", 3e-5, 7, "all"),
    ],
)
def test_presets_are_the_published_settings(preset, method, lr, steps, params):
    (report,) = TTASegmenter(Toy(), method, preset=preset).adapt(images()).reports
    published = {"lr": lr, "steps": steps, "params": params} | EXACT
    assert published.items() <= report.settings.items()
    assert len(report.losses) == steps


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_found_step_does_not_depend_on_the_scale_of_the_parameters(scale):
    model = Toy(finish=lambda logits: logits / scale)
    with torch.no_grad():
        model.head.weight *= scale
        model.head.bias *= scale
    moved, usual = (
        TTASegmenter(each, "pl", params="head", precision="fp32").adapt(images())
        for each in (model, Toy())
    )
    torch.testing.assert_close(moved.logits, usual.logits, atol=1e-2, rtol=0)
    assert 0.02 < drift(moved) < 0.25
    assert moved.reports[0].losses[-1] < moved.reports[0].losses[0]


@pytest.mark.parametrize("steps", [1, 4])
def test_an_overshooting_step_is_taken_back(steps):
    class NearlyFlat(Method):
        """Its pull on the logits almost cancels, so the first guess of a rate is far too large."""

        def loss(self, scene, logits):
            signs = torch.ones(logits.shape[-1])
            signs[1::2] = -0.98
            return (logits[:, 0] * signs).mean()

    result = TTASegmenter(Toy(), NearlyFlat(), steps=steps, params="head.bias").adapt(images())
    assert result.reports[0].status == "adapted"
    assert 0 < drift(result) < guard.MOST_DRIFT


@pytest.mark.parametrize("lr", [30.0, 1e30])
def test_the_guard_returns_the_source_when_steps_diverge(lr):
    model, image = Toy(), images()
    segmenter = TTASegmenter(model, "pl", lr=lr)
    (report,) = segmenter.adapt(image).reports
    assert report.status == "fallback" and "diverged" in report.reason
    with pytest.warns(RuntimeWarning, match="diverged") as caught:
        outputs = [segmenter(image), segmenter(image)]
    assert len(caught) == 1
    assert torch.equal(outputs[1], model(image))


def test_without_the_guard_only_non_finite_scores_fall_back():
    wild, broken = (
        TTASegmenter(Toy(), "pl", lr=lr, guard=False).adapt(images()) for lr in (30.0, 1e30)
    )
    assert wild.reports[0].status == "adapted" and drift(wild) > guard.MOST_DRIFT
    assert broken.reports[0].status == "fallback" and broken.logits.isfinite().all()


@pytest.mark.parametrize("lr", [None, 0.05])
def test_on_step_hands_out_what_fewer_steps_would_return(lr):
    segmenter, seen = TTASegmenter(Toy(), "pl", steps=3, lr=lr), []
    segmenter.adapt(images(2), on_step=seen.append)
    assert [(step.index, step.step) for step in seen] == [(i, s) for i in (0, 1) for s in (1, 2, 3)]
    for step in seen[3:]:
        shorter = segmenter.with_options(steps=step.step).adapt(images(2)[1:])
        assert torch.equal(step.logits, shorter.logits)


def test_the_seed_decides_random_views():
    first, same, other = (TTASegmenter(Toy(), "augco", seed=n)(images()) for n in (0, 0, 1))
    assert torch.equal(first, same) and not torch.equal(first, other)
