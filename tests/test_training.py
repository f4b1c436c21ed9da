import pytest
import torch
from toys import Toy, images, labelled, photo, wrapped

from sitta_sdk import IoUEstimator, MaskRefiner, train_iou_estimator, train_refiner
from sitta_sdk.engine.guard import change
from sitta_sdk.training import fit
from sitta_sdk.training.degrade import attacked
from sitta_sdk.training.masks import Degrading, make_masks

TRAINERS = [(train_refiner, MaskRefiner), (train_iou_estimator, IoUEstimator)]


def test_each_step_of_the_attack_degrades_the_mask_further():
    clean = wrapped("none").predict(photo())
    masks = attacked(wrapped(), photo(), 6)
    damage = [float(change(clean.task, clean.logits.flatten(2), m.flatten(2))) for m in masks]
    assert len(damage) == 6 and damage == sorted(damage) and 0.3 < damage[-1] < 0.8


@pytest.mark.parametrize("labels", [True, False])
def test_stored_masks_keep_the_prediction_and_the_chosen_target(tmp_path, labels):
    image, predicted = labelled()[0]
    how = Degrading(attack_steps=2, corruptions=3, labels=labels)
    (masks,) = make_masks(wrapped(), [(image, 3 - predicted)], tmp_path, how)
    logits, target = masks[0].read((slice(None), slice(None)))
    assert len(masks) == 6 and target.tolist() == (3 - predicted if labels else predicted).tolist()
    expected = wrapped("none").predict(image).probabilities[0]
    torch.testing.assert_close(logits.softmax(0), expected, atol=0.02, rtol=0)


def test_masks_are_stored_from_scores_in_any_layout(tmp_path):
    model = Toy(21, finish=lambda logits: logits.contiguous(memory_format=torch.channels_last))
    (masks,) = make_masks(wrapped(model=model), [photo()], tmp_path, Degrading(0, 1))
    assert [mask.shape for mask in masks] == [(21, 32, 40)] * 2


@pytest.mark.parametrize(("train", "kind"), TRAINERS)
@pytest.mark.parametrize("classes", [1, 4])
def test_training_lowers_the_loss_without_labels(train, kind, classes):
    torch.manual_seed(0)
    start, state = kind(), torch.get_rng_state()
    head = train(Toy(classes), list(images(4)), head=start, epochs=15, batch_size=4)
    assert head.history[-1]["training"] < 0.95 * head.history[0]["training"]
    assert not head.training and not start.history and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("train", "kind"), TRAINERS)
def test_the_papers_heads_train_on_images_of_several_sizes(train, kind):
    photos = [photo(0, (40, 70)), photo(1, (64, 48)), photo(2)]
    start = kind(4, side=64) if kind is IoUEstimator else kind(4)
    head = train(wrapped(), photos, head=start, epochs=1, attack_steps=1)
    assert not torch.equal(*(list(each.parameters())[-1] for each in (head, start)))


def test_a_killed_training_goes_on_without_making_masks_again(tmp_path, monkeypatch):
    model, passes = Toy(), []
    model.head.register_forward_hook(lambda *_: passes.append(1))
    options = {"head": "refiner-universal", "epochs": 3, "attack_steps": 1, "corruptions": 1}
    whole = train_refiner(wrapped(model=model), labelled(3), **options)

    validate, epochs = fit._validate, []

    def killed_in_the_second_epoch(*arguments):
        epochs.append(1)
        if len(epochs) == 2:
            raise KeyboardInterrupt
        return validate(*arguments)

    monkeypatch.setattr(fit, "_validate", killed_in_the_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        train_refiner(wrapped(model=model), labelled(3), folder=tmp_path, **options)
    passes.clear()
    resumed = train_refiner(wrapped(model=model), labelled(3), folder=tmp_path, **options)
    assert not passes and len(epochs) == 4 and resumed.history == whole.history
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_the_best_epoch_is_kept(monkeypatch):
    losses, weights = iter([3.0, 1.0, 2.0]), []

    def scripted(head, *_):
        weights.append(head.network.correction.weight.detach().clone())
        return next(losses)

    monkeypatch.setattr(fit, "_validate", scripted)
    head = train_refiner(wrapped(), labelled(2), head=MaskRefiner(), epochs=3, attack_steps=1)
    assert [torch.equal(head.network.correction.weight, w) for w in weights] == [False, True, False]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "at least one image"),
        (list(images(2)), {"corruptions": 1}, "cannot be corrupted"),
        (labelled(), {"crop": 64}, "height, width"),
        (labelled(), {"head": IoUEstimator()}, "MaskRefiner"),
    ],
)
def test_bad_requests_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        train_refiner(wrapped(), data, **{"head": "refiner-universal"} | options)
