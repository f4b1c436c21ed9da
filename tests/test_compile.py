"""`compile=True` replays a recording of the very code that runs eagerly."""

import copy
import pickle

import pytest
import torch
from families import FAMILIES
from toys import Toy, images, sparse_scene

from sitta_sdk import TTASegmenter
from sitta_sdk.engine.compiled import MOST_PROGRAMS
from sitta_sdk.methods import METHODS


@pytest.fixture
def recorded_only():
    """Runs the recorded stages as they are, which spares the minutes of the C++ compiler."""
    with torch.compiler.set_stance("force_eager"):
        yield


def pair(model, method, **options):
    eager = TTASegmenter(model, method, precision="fp32", **options)
    return eager, eager.with_options(compile=True)


def assert_alike(found, expected, atol=1e-3):
    torch.testing.assert_close(found.logits, expected.logits, atol=atol, rtol=0)
    for one, other in zip(found.reports, expected.reports, strict=True):
        assert (one.status, one.reason) == (other.status, other.reason)
        assert one.status != "adapted" or one.passes == other.passes
        assert one.status != "adapted" or one.losses == pytest.approx(other.losses, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "lr"),
    [(name, None) for name in METHODS] + [("pl", 0.05), ("auto", 0.05), ("pl", 30.0)],
)
def test_a_recording_replays_on_other_images(recorded_only, method, lr):
    if method == "augco" and torch.__version__ < "2.14":
        pytest.skip("older versions cannot record a generator")
    eager, compiled = pair(Toy(), method, lr=lr)
    batch = images(3)
    batch[2, 0, 0, 0] = torch.nan
    assert_alike(compiled.adapt(batch[:2]), eager.adapt(batch[:2]))
    assert compiled.adapt(batch[2:]).reports[0].fault == "input"


@pytest.mark.parametrize("method", ["stats", "pl", "auto"])
@pytest.mark.parametrize("family", ["tuple", "sigmoids", "no-batch-norm", "segformer"])
def test_the_output_keeps_its_form(recorded_only, family, method):
    if (family, method) == ("no-batch-norm", "stats"):
        pytest.skip("stats is refused without BatchNorm")
    eager, compiled = pair(FAMILIES[family].build(), method)
    batch, scores = FAMILIES[family].images(2), FAMILIES[family].scores
    with torch.inference_mode():
        found, expected = compiled(batch), eager(batch)
    assert type(found) is type(expected)
    torch.testing.assert_close(scores(found), scores(expected), atol=1e-3, rtol=0)


def test_the_early_exit_is_decided_for_each_image(recorded_only):
    model, image = sparse_scene()
    eager, compiled = pair(model, "auto")
    batch = torch.cat([image / 0.85, image, 0.2 * image])
    assert_alike(found := compiled.adapt(batch), eager.adapt(batch))
    assert [each.passes for each in found.reports] == [1, 1, 5]


def test_the_snapshot_is_renewed_only_through_the_wrapper(recorded_only):
    eager, compiled = pair(Toy(), "pl")
    before = compiled(images())
    eager.wrapped.head.weight.data.mul_(-1)
    assert torch.equal(compiled(images()), before)
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        torch.testing.assert_close(twin(images()), eager(images()), atol=1e-3, rtol=0)
    compiled.load_state_dict(eager.state_dict())
    torch.testing.assert_close(compiled(images()), eager(images()), atol=1e-3, rtol=0)
    assert compiled.double()(images().double()).dtype == torch.float64


def test_each_size_is_recorded_once_and_only_a_few_are(recorded_only):
    model, calls = Toy(), []
    model.head.register_forward_hook(lambda *_: calls.append(1))
    compiled = pair(model, "none")[1]
    for expected in ("all", 1):
        calls.clear()
        for side in range(MOST_PROGRAMS + 1):
            compiled(images(size=(16, 16 + side)))
        assert len(calls) > MOST_PROGRAMS if expected == "all" else len(calls) == 1


def test_a_model_that_branches_on_values_is_refused():
    model = Toy(finish=lambda logits: logits if logits.sum() > 0 else -logits)
    with pytest.raises(ValueError, match=r"\.item\(\)"):
        TTASegmenter(model, compile=True)(images())


def test_the_compiler_gives_the_eager_result():
    eager, compiled = pair(Toy(), "ent", lr=0.05)
    assert_alike(compiled.adapt(images(3)), eager.adapt(images(3)), atol=1e-2)
