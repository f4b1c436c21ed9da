"""What saves time changes no result."""

import pytest
import textbook
import torch
from families import FAMILIES
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models.segmentation.deeplabv3 import ASPP
from toys import Toy, calibrated, images

from sitta_sdk import TTASegmenter
from sitta_sdk.engine import layers, parameters
from sitta_sdk.engine.replica import Replica
from sitta_sdk.methods import METHODS
from sitta_sdk.tasks import Multiclass

LAYOUTS = (torch.contiguous_format, torch.channels_last)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(deadline=None, max_examples=200, derandomize=True, database=None)
@given(pairs(1, 9), pairs(1, 4), pairs(1, 3), pairs(0, 7), pairs(1, 6), st.booleans())
def test_a_convolution_has_torchs_gradients(size, kernel, stride, padding, dilation, bias):
    sides = zip(size, kernel, padding, dilation, strict=True)
    assume(all(side + 2 * p > d * (k - 1) for side, k, p, d in sides))
    own = nn.Conv2d(3, 2, kernel, stride, padding, dilation, bias=bias).double()
    image = images(2, size=size).double().requires_grad_()
    fast = layers._ConvolutionFunction.apply(
        image, own.weight, own.bias, (stride, padding, dilation)
    )
    found, expected = (
        torch.autograd.grad(output.sin().sum(), [image, *own.parameters()])
        for output in (fast, own(image))
    )
    torch.testing.assert_close(found, expected)


def wide_net():
    return nn.Sequential(nn.Conv2d(3, 128, 3, padding=1), ASPP(128, (2, 12, 70), 64), Toy(4, 64))


@pytest.mark.parametrize("params", ["norm", "all"])
def test_wide_layers_and_pooling_adapt_as_in_the_textbook_loop(params, monkeypatch):
    model, image, calls = calibrated(wide_net, size=(16, 16)), images(size=(64, 66)), []
    original = layers._kernel_gradient
    monkeypatch.setattr(layers, "_kernel_gradient", lambda *a: calls.append(1) or original(*a))
    options = {"lr": 1e-3, "steps": 2, "params": params}
    result = TTASegmenter(model, "pl", precision="fp32", guard=False, **options).adapt(image)
    expected = textbook.adapt(model, image, "pl", **options)
    assert (expected - result.source.logits).abs().max() > 0.01
    torch.testing.assert_close(result.logits, expected, atol=1e-3, rtol=0)
    assert bool(calls) == (params == "all")
    assert {type(each) for each in model.modules()} >= {nn.Conv2d, nn.AdaptiveAvgPool2d}


def test_a_convolution_whose_geometry_was_set_by_hand_adapts():
    model = nn.Sequential(nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3, 2), Toy(4, 128))
    model[1].stride = model[1].padding = 1
    result = TTASegmenter(model, "pl", params="all", steps=1).adapt(images(size=(64, 64)))
    assert result.reports[0].status == "adapted"


@pytest.mark.parametrize("given_layout", LAYOUTS)
@pytest.mark.parametrize("out_layout", LAYOUTS)
def test_probabilities_can_be_written_to_any_layout(given_layout, out_layout):
    logits = images(channels=20).contiguous(memory_format=given_layout)
    out = torch.empty_like(logits, memory_format=out_layout)
    torch.testing.assert_close(Multiclass().probabilities(logits, out), logits.softmax(1))
    torch.testing.assert_close(out, logits.softmax(1))


def test_pooling_keeps_features_and_gradients_channels_last():
    replica = Replica(ASPP(8, (2,), 8))
    layers.speed_up_gradients(replica)
    features = images(channels=8).contiguous(memory_format=torch.channels_last).requires_grad_()
    output = replica.module(features)
    (gradient,) = torch.autograd.grad(output.square().sum(), features)
    assert output.stride(1) == gradient.stride(1) == 1


@pytest.mark.parametrize("method", METHODS)
def test_a_class_ruled_out_with_minus_infinity_spoils_nothing(method):
    ruled_out = torch.tensor([0, 0, 0, -torch.inf])[:, None, None]
    result = TTASegmenter(Toy(finish=lambda logits: logits + ruled_out), method).adapt(images())
    assert result.reports[0].status == ("unchanged" if method == "none" else "adapted")
    assert result.logits.isfinite().all() and result.mask.max() < 3


@pytest.mark.parametrize("tile", [None, 24])
@pytest.mark.parametrize("method", METHODS)
def test_the_source_need_not_be_kept(method, tile):
    segmenter, batch = TTASegmenter(Toy(), method, tile=tile), images(2)
    batch[0, 0, 0, 0] = torch.nan
    kept, lean = segmenter.adapt(batch), segmenter.adapt(batch, keep_source=False)
    torch.testing.assert_close(lean.logits, kept.logits, atol=0, rtol=0, equal_nan=True)
    assert [each.status for each in lean.reports] == [each.status for each in kept.reports]
    with pytest.raises(ValueError, match="keep_source"):
        _ = lean.source_mask


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_read_alike_without_the_source(family):
    case = FAMILIES[family]
    segmenter, image = TTASegmenter(case.build(), "pl", steps=1), case.images(1)
    kept, lean = segmenter.adapt(image), segmenter.adapt(image, keep_source=False)
    assert lean.task == kept.task
    torch.testing.assert_close(lean.logits, kept.logits)


@pytest.mark.parametrize(
    ("method", "options", "saved"),
    [("stats", {}, 1), ("pl", {}, 1), ("ref", {"lr": 1e-3}, 1), ("ref", {}, 0), ("auto", {}, 0)],
)
def test_a_source_pass_that_nothing_reads_is_saved(method, options, saved):
    segmenter = TTASegmenter(Toy(), method, **options)
    kept, lean = (segmenter.adapt(images(), keep_source=keep).reports[0] for keep in (True, False))
    assert kept.passes - lean.passes == saved


@pytest.mark.parametrize("lr", [None, 0.02])
def test_parameters_in_many_blocks_adapt_as_in_one(lr, monkeypatch):
    model = Toy()
    model.unused = nn.Linear(20, 20)
    segmenter = TTASegmenter(model, "pl", params="all", lr=lr, precision="fp32", guard=False)
    whole = segmenter.adapt(images())
    monkeypatch.setattr(parameters, "_BLOCK_VALUES", 20)
    assert whole.reports[0].status == "adapted"
    with torch.compiler.set_stance("force_eager"):
        for each in (segmenter, segmenter.with_options(compile=True)):
            torch.testing.assert_close(each(images()), whole.logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("norm", "stride"), [(nn.BatchNorm2d, 1), (nn.InstanceNorm2d, 32 * 40)])
def test_passes_are_channels_last_unless_the_norms_would_undo_it(norm, stride):
    model, strides = Toy(norm=norm), []
    model.body[0].register_forward_hook(lambda _, __, output: strides.append(output.stride(1)))
    TTASegmenter(model, "pl", steps=1)(images())
    assert strides == [stride, stride]


def test_a_model_that_reuses_its_output_buffer_gives_each_image_its_own_result():
    buffer, batch = torch.empty(1, 1, 32, 40), images(2)
    reusing = TTASegmenter(Toy(1, finish=lambda logits: buffer.copy_(logits)), "stats")
    expected = TTASegmenter(Toy(1), "stats").adapt(batch)
    assert [each.status for each in expected.reports] == ["adapted"] * 2
    torch.testing.assert_close(reusing.adapt(batch).logits, expected.logits)
