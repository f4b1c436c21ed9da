"""Models from the real libraries, however they are held and whatever they are fed."""

import copy
import warnings

import lightning
import peft
import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from families import FAMILIES, segformer, small_smp
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision import models
from toys import Toy, calibrated, images, photo

from sitta_sdk import TTASegmenter
from sitta_sdk.adapters.containers import leaves

EXACT = {"precision": "fp32"}


def assert_adapts(model, image):
    with torch.no_grad():
        bare = model(image)
    for options in ({}, {"method": "pl", "steps": 1}):
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            output = TTASegmenter(model, **options)(image)
        assert [each.shape for each in leaves(output)] == [each.shape for each in leaves(bare)]
    assert not torch.allclose(leaves(output)[0], leaves(bare)[0])


@pytest.mark.parametrize(
    "name", [name for name in models.list_models(models.segmentation) if "101" not in name]
)
def test_torchvision(name):
    model = calibrated(lambda: models.get_model(name, weights_backbone=None), size=(32, 32))
    assert_adapts(model, images(size=(33, 41)))


@pytest.mark.parametrize("architecture", smp.MODEL_ARCHITECTURES_MAPPING)
def test_smp(architecture):
    encoder = {
        "dpt": "tu-test_vit",
        "pan": "mobilenet_v2",
        "deeplabv3": "mobilenet_v2",
        "deeplabv3plus": "mobilenet_v2",
    }
    size = {"dpt": (160, 160), "pan": (128, 128)}.get(architecture, (64, 64))

    def build():
        return smp.create_model(
            architecture,
            encoder.get(architecture, "tu-test_resnet"),
            None,
            classes=3,
            activation="softmax2d",
            aux_params={"classes": 2},
        )

    assert_adapts(calibrated(build, size=size), images(size=size))


@pytest.mark.parametrize("family", ["segformer", "mask2former"])
def test_transformers_processors_and_pipelines(family):
    kind = {"segformer": "Segformer", "mask2former": "Mask2Former"}[family]
    processor = getattr(transformers, f"{kind}ImageProcessor")(size={"height": 64, "width": 64})
    segmenter, picture = (
        TTASegmenter(FAMILIES[family].build(), "pl", steps=2),
        Image.fromarray(photo(size=(64, 64))),
    )
    inputs = processor(picture, return_tensors="pt")
    result = segmenter.adapt(**inputs)
    (mask,) = processor.post_process_semantic_segmentation(segmenter(**inputs), [(64, 64)])
    assert result.reports[0].status == "adapted" and (mask == result.mask[0]).float().mean() > 0.999

    pipeline = transformers.pipeline("image-segmentation", segmenter, image_processor=processor)
    areas = {
        int(each["label"][6:]): each["mask"].histogram()[255]
        for each in pipeline(picture, subtask="semantic")
    }
    assert areas == {int(label): int((mask == label).sum()) for label in mask.unique()}


def test_the_models_own_methods_stay(tmp_path):
    segmenter = TTASegmenter(model := segformer())
    assert segmenter.config is model.config
    segmenter.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path).state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("method", ["auto", "pl"])
def test_as_the_predictor_of_a_sliding_window(method):
    segmenter = TTASegmenter(FAMILIES["monai-unet-3d"].build(), method)
    volume = images(1, 1, (16, 16, 32))
    with torch.no_grad():
        scores = sliding_window_inference(MetaTensor(volume), (16, 16, 16), 2, segmenter, overlap=0)
    assert isinstance(scores, MetaTensor)
    torch.testing.assert_close(scores.as_tensor()[..., 16:], segmenter(volume[..., 16:]))
    assert not torch.allclose(segmenter(volume), segmenter.wrapped(volume))


class Checkpointed(Toy):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, image):
        return self.head(checkpoint(self.body, image, use_reentrant=self.reentrant))


def normalised(apply):
    model = Toy()
    apply(model.head)
    return model


HOLDERS = {
    "DataParallel": lambda: nn.DataParallel(Toy()),
    "compiled": lambda: torch.compile(Toy()),
    "scripted": lambda: torch.jit.script(Toy()),
    "traced": lambda: torch.jit.trace(Toy(), images()),
    "checkpointed": lambda: Checkpointed(False),
    "reentrant": lambda: Checkpointed(True),
    "weight_norm": lambda: normalised(nn.utils.weight_norm),
    "parametrised": lambda: normalised(nn.utils.parametrizations.weight_norm),
    "synchronised": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Toy()),
    "training": lambda: Toy().train(),
    "lora": lambda: peft.get_peft_model(Toy(), peft.LoraConfig(target_modules=["head"])),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["auto", "pl"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_however_it_is_held(holder, method):
    # Striped, so that a smaller view disagrees.
    image = images() + 2 * (torch.arange(40) % 2)
    result = TTASegmenter(HOLDERS[holder](), method, **EXACT).adapt(image)
    assert result.reports[0].status == "adapted"
    # TorchScript takes no hooks, so its statistics are out of reach.
    if not (method == "auto" and holder in ("scripted", "traced")):
        expected = TTASegmenter(Toy(), method, **EXACT)(image)
        torch.testing.assert_close(result.logits, expected, atol=2e-3, rtol=0)


def test_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        output = TTASegmenter(nn.parallel.DistributedDataParallel(Toy()), "pl")(images())
    finally:
        torch.distributed.destroy_process_group()
    assert torch.equal(output, TTASegmenter(Toy(), "pl")(images()))


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_wraps_itself_in_predict():
    class Module(lightning.LightningModule, Toy):
        forward = Toy.forward

        def predict_step(self, batch):
            return TTASegmenter(self, "pl")(batch)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (output,) = trainer.predict(Module(), torch.utils.data.DataLoader(images()))
    assert torch.equal(output, TTASegmenter(Toy(), "pl")(images()))


def test_lora_weights_alone_can_adapt():
    result = TTASegmenter(HOLDERS["lora"](), "pl", params="*lora_*").adapt(images())
    assert result.reports[0].status == "adapted"


def test_tied_weights_stay_tied():
    tied = Toy()
    tied.body[5].weight = tied.body[1].weight
    options = {"method": "ent", "lr": 0.1, "steps": 1, "params": "body.1.weight"} | EXACT
    twin = copy.deepcopy(tied)
    logits = twin(images())
    (-(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()).backward()
    twin.body[1].weight.data -= 0.1 * twin.body[1].weight.grad
    torch.testing.assert_close(
        TTASegmenter(tied, **options)(images()), twin(images()), atol=1e-4, rtol=0
    )


@pytest.mark.filterwarnings("ignore")
def test_frozen_and_quantised_graphs_are_refused():
    with pytest.raises(ValueError, match="frozen"):
        TTASegmenter(torch.jit.freeze(torch.jit.script(Toy())))
    with pytest.raises(ValueError, match="quantised"):
        TTASegmenter(torch.ao.quantization.quantize_dynamic(segformer()))


def test_an_odd_size_is_padded_and_cut_back():
    output = TTASegmenter(calibrated(lambda: small_smp(smp.FPN)))(images(size=(45, 70)))
    assert output.shape == (1, 3, 45, 70)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    method=st.sampled_from(["auto", "auto", "stats", "pl", "ref", "augco"]),
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    channels=st.sampled_from([1, 3, 4, 13]),
    classes=st.sampled_from([1, 2, 5, 150]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    scale=st.sampled_from([0, 1, 60]),
    favourite=st.sampled_from([0, 1000]),
)
def test_any_shape_class_count_and_dtype(method, size, channels, classes, dtype, scale, favourite):
    model = Toy(classes, channels).to(dtype)
    model.head.bias.data[0] += favourite
    image = (scale * images(1, channels, size) + 2 * scale).to(dtype)
    result = TTASegmenter(model, method).adapt(image)
    assert result.logits.shape == (1, classes, *size) and result.logits.isfinite().all()
    assert result.reports[0].reason and (method != "auto" or not result.reports[0].fault)
