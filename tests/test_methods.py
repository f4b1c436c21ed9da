"""The methods compute what the paper says, and the step rule and the guard hold them in check."""

import pytest
import textbook
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.fx.experimental.proxy_tensor import make_fx
from toys import Toy, calibrated, group_norm, images

from sitta_sdk import Method, TTASegmenter
from sitta_sdk.adapters.call import Call
from sitta_sdk.engine import guard
from sitta_sdk.engine.parameters import ParameterVector, select_parameters
from sitta_sdk.engine.precision import Precision
from sitta_sdk.engine.replica import Replica
from sitta_sdk.engine.scene import Scene
from sitta_sdk.engine.source import Source
from sitta_sdk.engine.step import Stepper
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


def test_the_loss_is_taken_at_the_size_of_the_input():
    model, image = Toy(finish=nn.AvgPool2d(4)), images()
    expected = textbook.adapt(model, image, "pl", lr=0.1, steps=3)
    segmenter = TTASegmenter(model, "pl", lr=0.1, steps=3, **EXACT)
    torch.testing.assert_close(segmenter.adapt(image).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lr", [None, 0.05])
@pytest.mark.parametrize("name", [name for name in METHODS if "steps" in METHODS[name].defaults])
def test_a_step_traces_as_a_pure_function(name, lr):
    model, image = Toy(), images()
    method, settings = TTASegmenter(model, name, steps=1, lr=lr).options.resolve()
    replica, kept = Replica(model), {}
    with method.watch(replica.module, kept):
        source = Source(replica.module, Call.of((image,), {}), settings)
    scene = Scene(replica.module, source, settings, Precision(None, fast=True))
    scene.kept = kept
    method.prepare(scene)
    stepper = Stepper(scene, method, ParameterVector(replica, select_parameters(model, None)[1]))
    first = stepper.initial(source.logits)
    traced = make_fx(lambda state, image: stepper.step(state, image))(first, image)

    # Replayed on inputs other than the traced ones, so that nothing can have been baked in.
    inputs = stepper.step(first, image)[0], image * 1.01
    scene.generator.manual_seed(1)
    replayed = traced(*inputs)
    scene.generator.manual_seed(1)
    torch.testing.assert_close(replayed, stepper.step(*inputs))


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


@pytest.mark.parametrize("method", ["stats", "auto"])
def test_statistics_undo_some_of_a_loss_of_contrast(method):
    model, image = calibrated(Toy), 0.7 * images(size=(64, 64), seed=9) + 0.5
    truth = model(image).argmax(1)
    result = TTASegmenter(model, method).adapt(0.3 * image)
    before, after = ((mask == truth).float().mean() for mask in (result.source_mask, result.mask))
    assert after > before + 0.05


def test_stats_mixes_the_early_layers_by_their_shift():
    model, image = Toy(), images()
    result = TTASegmenter(model, "stats", precision="fp32")(image)
    variance, mean = torch.var_mean(model.body[0](image).detach(), (0, 2, 3), correction=0)
    own, stored = Normal(mean, variance.sqrt()), Normal(0.0, 1.0)
    shift = (kl_divergence(own, stored) + kl_divergence(stored, own)).median()
    weight = 0.85 * shift / (shift + 0.2)
    model.body[1].running_mean.lerp_(mean, weight)
    model.body[1].running_var.lerp_(variance, weight)
    torch.testing.assert_close(result, model(image), atol=1e-3, rtol=0)


def test_stats_takes_one_pass_beside_the_source():
    assert TTASegmenter(Toy(), "stats").adapt(images()).reports[0].passes == 2


def test_auto_spends_one_pass_on_an_image_without_shift():
    model, image = Toy().train(), images()
    with torch.no_grad():
        for _ in range(80):
            model(image)
    (report,) = TTASegmenter(model).adapt(image).reports
    assert (report.status, report.passes) == ("unchanged", 1) and "shift" in report.reason


def test_auto_stops_without_batch_norm_when_a_smaller_view_agrees():
    smooth = nn.functional.interpolate(images(size=(4, 4)), (128, 128), mode="bicubic")
    (report,) = TTASegmenter(Toy(norm=group_norm)).adapt(smooth).reports
    assert (report.status, report.passes) == ("unchanged", 2) and "view" in report.reason


def test_auto_keeps_left_and_right_apart():
    class Sided(Toy):
        """Calls what is bright "left" or "right" by where in the image it is."""

        def forward(self, image):
            side = torch.linspace(-1, 1, image.shape[-1]).sign()
            bright = 3 * image[:, :1].float() + 0.01 * super().forward(image)[:, :1]
            return torch.cat([0 * bright, bright - 9 * side.relu(), bright - 9 * (-side).relu()], 1)

    result = TTASegmenter(Sided()).adapt(images(size=(64, 64)))
    assert result.reports[0].status == "adapted" and result.mask.unique().tolist() == [0, 1, 2]
    assert (result.mask == result.source_mask).float().mean() > 0.9
    assert not (result.mask[..., :30] == 2).any() and not (result.mask[..., 34:] == 1).any()


def test_auto_takes_steps_when_given_a_rate():
    (report,) = TTASegmenter(Toy(), lr=0.01).adapt(images()).reports
    assert len(report.losses) == report.settings["steps"] > 0
