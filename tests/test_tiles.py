"""Large images."""

import pytest
import torch
from families import FAMILIES, form
from torch import nn
from toys import Toy, group_norm, images

from sitta_sdk import Method, TTASegmenter
from sitta_sdk.adapters.tiles import Tiles
from sitta_sdk.methods import METHODS

SIZE = (150, 101)


class Negating(Method):
    """A change of the model that is known without seeing the image."""

    defaults = {}

    def __init__(self):
        self.prepared = 0

    def prepare(self, scene):
        self.prepared += 1
        scene.model.finish = torch.neg


def test_it_adapts_once_and_leaves_no_seams():
    model, image, method = Toy(), images(size=SIZE), Negating()
    result = TTASegmenter(model, method, tile=64, precision="fp32").adapt(image)
    whole = model(image).detach()
    assert method.prepared == 1 and "6 tiles" in result.reports[0].reason
    torch.testing.assert_close(result.logits, -whole, atol=0.03, rtol=0)
    torch.testing.assert_close(result.source.logits, whole, atol=0.03, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_tiles_and_the_model_sees_nothing_large(method):
    model, image, sides = Toy(), images(size=(30, 25)).repeat(1, 1, 5, 4), []
    model.register_forward_pre_hook(lambda _, inputs: sides.append(max(inputs[0].shape[2:])))
    segmenter = TTASegmenter(model, method, tile=48)
    result = segmenter.adapt(image)
    assert max(sides) <= 64 and torch.equal(segmenter(image), result.logits)
    assert torch.equal(result.logits, result.source.logits) == (method == "none")
    assert (result.mask == segmenter.with_options(tile=None).adapt(image).mask).float().mean() > 0.8


def test_the_guard_looks_at_the_whole_image():
    # Faint where the mosaic is taken, so that a small change there is a large one elsewhere.
    image = images(size=SIZE)
    taken = Tiles(SIZE, 48).mosaic(torch.arange(image[0, 0].numel()).view(1, 1, *SIZE))
    image.view(3, -1)[:, taken.flatten()] *= 0.01
    segmenter = TTASegmenter(Toy(), "pl", params="body.0.weight", tile=48)
    result = segmenter.adapt(image)
    assert result.reports[0].fault == "diverged" and torch.equal(result.mask, result.source_mask)
    assert segmenter.with_options(guard=False).adapt(image).reports[0].fault is None


def test_views_vote_on_each_tile_without_batch_norm():
    result = TTASegmenter(Toy(norm=group_norm), tile=48).adapt(images(size=SIZE))
    assert (result.mask != result.source_mask).any()


@pytest.mark.parametrize(
    "family", ["tuple", "softmax", "torchvision", "segformer", "monai-unet-3d"]
)
def test_the_output_keeps_its_form(family):
    each = FAMILIES[family]
    model, image = each.build(), images(1, each.channels, [2 * side for side in each.size])
    assert form(TTASegmenter(model, "pl", steps=1, tile=each.size)(image)) == form(model(image))


def test_a_small_image_is_not_tiled():
    assert torch.equal(TTASegmenter(Toy(), tile=64)(images()), TTASegmenter(Toy())(images()))


def test_a_nan_pixel_outside_the_mosaic_is_a_fault():
    image = images(size=SIZE)
    image[..., 0, 0] = torch.nan
    assert TTASegmenter(Toy(), tile=48).adapt(image).reports[0].fault == "input"


def test_running_out_of_memory_names_the_option():
    model = Toy(finish=lambda logits: nn.functional.interpolate(logits, (2**22, 2**22)))
    with pytest.raises(torch.OutOfMemoryError, match="tile="):
        TTASegmenter(model)(images())


def test_what_cannot_be_tiled_is_refused():
    with pytest.raises(ValueError, match="each axis"):
        TTASegmenter(Toy(), tile=(16, 16, 16))(images())
    queries = TTASegmenter(FAMILIES["eomt"].build(), "none", tile=64)
    assert queries.adapt(images(size=(64, 100))).mask.shape == (1, 64, 100)
    with pytest.raises(ValueError, match="`adapt`"):
        queries(images(size=(64, 100)))
