"""The wrapper's promises, for every registered method on every family of models."""

import copy
import functools
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from families import FAMILIES, TOYS, form
from toys import Toy, images

from sitta_sdk import TTASegmenter
from sitta_sdk.adapters.containers import tensors_in
from sitta_sdk.methods import METHODS
from sitta_sdk.methods.batch_norm import batch_norms

every_method = pytest.mark.parametrize("method", METHODS)


@functools.cache
def model_of(family):
    return FAMILIES[family].build()


def wrap(model, method, **options):
    if method == "stats" and not batch_norms(model):
        with pytest.raises(ValueError, match="BatchNorm"):
            TTASegmenter(model, method)
        pytest.skip("stats is refused without BatchNorm")
    steps = {"steps": 1} if METHODS[method].defaults.get("steps") else {}
    return TTASegmenter(model, method, **steps | options)


def snapshot(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {
        "tensors": [
            (name, id(t), t.requires_grad, t.stride(), t.dtype, t._version, t.grad is None)
            for name, t in tensors
        ],
        "values": [float(t.detach().double().sum()) for _, t in tensors],
        "modules": [
            (id(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m)))
            for m in model.modules()
        ],
    }


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
        torch.get_num_threads(),
    )


@every_method
@pytest.mark.parametrize("family", FAMILIES)
def test_adapts_each_image_alone_and_changes_nothing(family, method):
    model, batch = model_of(family), FAMILIES[family].images(2)
    segmenter = wrap(model, method)
    seeds = torch.get_rng_state()
    with torch.no_grad():
        bare = model(batch)
    # Some releases of Mask2Former draw a random number even in eval mode.
    draws = not torch.equal(seeds, torch.get_rng_state())
    model.train()
    try:
        before, pixels = (snapshot(model), global_state()), batch.clone()
        with torch.random.fork_rng(devices=[], enabled=draws):
            output, result = segmenter(batch), segmenter.adapt(batch[1:])
        assert (snapshot(model), global_state()) == before
    finally:
        model.eval()
    assert torch.equal(batch, pixels)

    assert form(output) == form(bare)
    assert not any(tensor.requires_grad for _, tensor in tensors_in(output))
    read = FAMILIES[family].probabilities
    torch.testing.assert_close(read(output, batch)[1:], result.probabilities, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        read(bare, batch)[1:], result.source.probabilities, atol=1e-3, rtol=0
    )

    (report,) = result.reports
    assert report.reason and report.passes >= 1 and report.seconds > 0
    may_exit = method in ("none", "auto") or (method == "stats" and "content" in report.reason)
    assert report.status == "adapted" or (may_exit and not report.fault)
    assert torch.equal(result.logits, result.source.logits) == (report.status != "adapted")


@every_method
@pytest.mark.parametrize("family", TOYS)
def test_works_under_no_grad_and_inference_mode(family, method):
    batch = FAMILIES[family].images(1)
    expected = wrap(model_of(family), method).adapt(batch).logits
    with torch.no_grad():
        assert torch.equal(wrap(model_of(family), method).adapt(batch).logits, expected)
    with torch.inference_mode():
        made_inside = wrap(FAMILIES[family].build(), method)
        assert torch.equal(made_inside.adapt(batch.clone()).logits, expected)


@every_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, "autocast"])
def test_works_in_any_dtype(method, dtype):
    expected = wrap(Toy(), method, precision="fp32").adapt(images())
    cast = torch.float32 if dtype == "autocast" else dtype
    segmenter, batch = wrap(Toy().to(cast), method), images().to(cast)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        output, result = segmenter(batch), segmenter.adapt(batch)
        assert output.dtype == segmenter.wrapped(batch).dtype
    assert result.reports[0].status == expected.reports[0].status
    assert (output.argmax(1) == expected.mask).float().mean() > 0.95


@every_method
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_works_on_an_accelerator(method):
    device = torch.accelerator.current_accelerator()
    expected = wrap(Toy(), method, precision="fp32").adapt(images())
    result = wrap(Toy(), method).to(device).adapt(images().to(device))
    assert result.logits.device.type == device.type
    assert (result.mask.cpu() == expected.mask).float().mean() > 0.95


@every_method
def test_the_model_is_untouched_even_during_a_call(method):
    model, seen = Toy().train(), []
    model.head.register_forward_hook(lambda *_: seen.append(snapshot(model)))
    before = snapshot(model)
    wrap(model, method)(images())
    assert seen and all(each == before for each in seen)


@every_method
def test_threads_and_order_change_no_result(method):
    segmenter, batches = wrap(Toy(), method), [images(seed=seed) for seed in range(6)]
    alone = [segmenter(batch) for batch in reversed(batches)][::-1]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(segmenter, batches), alone))


@every_method
def test_starts_from_the_current_weights_whatever_the_gradients(method):
    model = Toy()
    segmenter = wrap(model, method)
    first = segmenter(images())
    model.head.weight.data.mul_(-1)
    expected = wrap(copy.deepcopy(model), method)(images())
    model(images()).sum().backward()
    assert torch.equal(segmenter(images()), expected)
    assert not torch.allclose(expected, first)


@every_method
def test_assumes_no_normalisation(method):
    class Normalising(Toy):
        def forward(self, image):
            return super().forward(image.sub_(100).div_(32))

    pixels = images() * 32 + 100
    before = pixels.clone()
    result = wrap(Normalising(), method, precision="fp32")(pixels)
    torch.testing.assert_close(
        result, wrap(Toy(), method, precision="fp32")(images()), atol=0.02, rtol=0
    )
    assert torch.equal(pixels, before)


@every_method
def test_extra_arguments_are_cut_and_moved_with_the_image(method):
    class WithDepth(Toy):
        def forward(self, image, depth, *, gain):
            return super().forward(image + depth[:, None]) * gain

    batch, depth = images(2), images(2, 1, seed=1)[:, 0]
    segmenter = wrap(WithDepth(), method)
    together = segmenter(batch, depth, gain=2.0)
    assert torch.equal(together[1:], segmenter(batch[1:], depth=depth[1:], gain=2.0))
    assert not torch.allclose(together, segmenter(batch, depth.flip(0), gain=2.0))


@every_method
def test_a_nan_image_spoils_nothing_else(method):
    segmenter, batch = wrap(Toy(), method), images(3)
    clean = segmenter(batch)
    batch[1, 0, 3, 3] = torch.nan
    result = segmenter.adapt(batch)
    assert result.reports[1].status == "fallback" and "NaN" in result.reports[1].reason
    assert torch.equal(result.logits[::2], clean[::2])


@every_method
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_a_constant_image_gets_finite_scores(method, value):
    assert wrap(Toy(), method)(torch.full((1, 3, 32, 32), value)).isfinite().all()


@every_method
@pytest.mark.parametrize("cap", [1, 2, 3, 4, 7])
def test_max_passes_is_kept(method, cap):
    model, calls = Toy(), []
    model.head.register_forward_hook(lambda *_: calls.append(1))
    (report,) = TTASegmenter(model, method, max_passes=cap).adapt(images()).reports
    assert len(calls) <= report.passes <= cap
    assert report.status != "fallback"


@every_method
def test_no_tensor_outlives_a_call_or_piles_up_over_steps(method):
    def live_tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects(generation=0))

    has_steps = "steps" in METHODS[method].defaults
    segmenter = wrap(Toy(), method, **{"steps": 5} if has_steps else {})
    batch, counts = images(), []
    segmenter(batch)
    gc.collect(0)
    gc.disable()
    try:
        segmenter.adapt(batch, on_step=lambda _: counts.append(live_tensors()))
        assert live_tensors() == 0
    finally:
        gc.enable()
    # One scalar, the loss, is kept of each step.
    assert not counts or counts[3] - counts[1] <= 2
