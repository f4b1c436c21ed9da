"""The default and `stats`: what they mend, what they leave alone, and what they spend."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from toys import Toy, calibrated, group_norm, images, sparse_scene

from sitta_sdk import TTASegmenter
from sitta_sdk.methods import batch_norm
from sitta_sdk.methods.doubt import Doubt, crowding_of
from sitta_sdk.tasks import Multiclass


@pytest.mark.parametrize("method", ["stats", "auto"])
def test_statistics_undo_some_of_a_loss_of_contrast(method):
    model, image = calibrated(Toy), 0.7 * images(size=(64, 64), seed=9) + 0.5
    truth = model(image).argmax(1)
    result = TTASegmenter(model, method).adapt(0.3 * image)
    before, after = ((mask == truth).float().mean() for mask in (result.source_mask, result.mask))
    assert after > before + 0.05


def test_layers_mix_by_their_shift_and_deep_ones_only_their_means():
    model, image = Toy(), images()
    variance, mean = torch.var_mean(model.body[0](image).detach(), (0, 2, 3), correction=0)
    own, stored = Normal(mean, variance.sqrt()), Normal(0.0, 1.0)
    shift = (kl_divergence(own, stored) + kl_divergence(stored, own)).median()
    weight = 0.85 * shift / (shift + 0.2)
    first, second = layers = batch_norm.batch_norms(model)
    with batch_norm.measuring(layers, lambda each: batch_norm.mix(each, 1.0, 0.3), deepest=1):
        model(image)
    torch.testing.assert_close(first.running_mean, weight * mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(first.running_var, 1 + weight * (variance - 1), atol=1e-4, rtol=0)
    assert second.running_mean.any() and (second.running_var == 1).all()


def test_stats_takes_one_pass_and_adapt_adds_the_source():
    model, calls = Toy(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    TTASegmenter(model, "stats")(images())
    assert len(calls) == 1
    assert TTASegmenter(model, "stats").adapt(images()).reports[0].passes == 2


def test_an_unsure_class_is_doubted_only_where_classes_are_few():
    def doubted(sure_classes):
        logits = torch.zeros(1, 8, 12, 12)
        for label in range(sure_classes):
            logits[0, label, label::sure_classes] = 9
        logits[..., 0, 0] = 0.5 * (torch.arange(8) == 7)
        crowding = crowding_of(Multiclass(), logits)
        return Doubt()(Multiclass(), logits, torch.tensor(0.0), crowding)[0, :, 0, 0].argmax() != 7

    assert doubted(2) and not doubted(6)


def test_auto_spends_one_pass_on_an_image_without_shift():
    model, image = Toy().train(), images()
    with torch.no_grad():
        for _ in range(80):
            model(image)
    (report,) = TTASegmenter(model).adapt(image).reports
    assert (report.status, report.passes) == ("unchanged", 1) and "shift" in report.reason


def test_a_small_shift_of_an_image_with_few_classes_gets_doubt_alone():
    model, image = sparse_scene()
    result = TTASegmenter(model).adapt(torch.cat([image, 0.2 * image]))
    assert [(each.status, each.passes) for each in result.reports] == [
        ("adapted", n) for n in (1, 5)
    ]
    handicaps = (result.source.logits - result.logits)[0].flatten(1)
    assert handicaps.max() > 1 and handicaps.std(1).max() < 1e-4
    for options in ({"steps": 2}, {"tile": (64, 62)}):
        assert TTASegmenter(model, **options).adapt(image).reports[0].status == "unchanged"


def test_stats_gives_way_to_the_source_on_such_an_image():
    model, image = sparse_scene()
    assert torch.equal(TTASegmenter(model, "stats")(image), model(image))


def test_auto_stops_without_batch_norm_when_a_smaller_view_agrees():
    smooth = nn.functional.interpolate(images(size=(4, 4)), (128, 128), mode="bicubic")
    (report,) = TTASegmenter(Toy(norm=group_norm)).adapt(smooth).reports
    assert (report.status, report.passes) == ("unchanged", 2) and "view" in report.reason


class Pointing(Toy):
    """Calls a stripe "left" or "right" by the way it brightens, or both the same."""

    def __init__(self, is_sided):
        super().__init__()
        self.is_sided = is_sided

    def forward(self, image):
        slope = torch.gradient(image[:, :1].float(), dim=-1)[0] * image.shape[-1]
        slope = slope if self.is_sided else slope.abs()
        return torch.cat([1 + 0 * super().forward(image)[:, :1], slope, -slope], 1)


@pytest.mark.parametrize("is_sided", [True, False])
def test_auto_drops_the_flip_for_left_and_right_classes(is_sided):
    image = torch.linspace(-3, 3, 64).clamp(-1, 1).expand(1, 3, 64, 64)
    result = TTASegmenter(Pointing(is_sided)).adapt(image)
    assert ("dropped the flipped view" in result.reports[0].reason) == is_sided
    assert result.mask.unique().tolist() == [0, 1] and result.probabilities[:, 2].max() < 0.25
    assert (result.mask == result.source_mask).float().mean() > 0.95


def test_under_max_passes_auto_returns_what_it_has():
    reports = [TTASegmenter(Toy(), max_passes=cap).adapt(images()).reports[0] for cap in (2, 3, 9)]
    assert [(each.status, each.passes) for each in reports] == [("adapted", n) for n in (2, 3, 5)]


def test_auto_takes_steps_when_given_a_rate():
    (report,) = TTASegmenter(Toy(), lr=0.01).adapt(images()).reports
    assert len(report.losses) == report.settings["steps"] > 0
