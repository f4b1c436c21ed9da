from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toys import images, labelled, photo

from sitta_sdk.evaluation.corruptions import CORRUPTIONS, Corrupted, corrupt


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_every_severity_changes_the_photo_and_the_last_more_than_the_first(name):
    pixels, state = photo(size=(64, 80)), np.random.get_state()[1].copy()
    copies = [corrupt(pixels, name, severity) for severity in range(1, 6)]
    assert all(copy.shape == pixels.shape and copy.dtype == np.uint8 for copy in copies)
    damage = [np.abs(copy.astype(int) - pixels).mean() for copy in copies]
    assert min(damage[1:]) > 0 and damage[4] > damage[0]
    assert np.array_equal(corrupt(pixels, name, 5), copies[4])
    assert np.array_equal(np.random.get_state()[1], state)


def test_order_and_threads_do_not_matter_but_the_seed_does():
    dataset = Corrupted(labelled(2), ["fog", "shot_noise"], [2, 4])
    backwards = [dataset[index][0] for index in reversed(range(8))][::-1]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(
            [image for image, _ in pool.map(dataset.__getitem__, range(8))], backwards
        )
    assert not np.array_equal(Corrupted(labelled(2), ["fog"], [2], seed=1)[0][0], backwards[0])


def test_the_rotation_gives_every_condition_equally_often():
    dataset = Corrupted([labelled()[0]] * 30, per_image=2)
    abouts = [dataset.about(index) for index in range(len(dataset))]
    conditions = [(each.corruption, each.severity) for each in abouts]
    assert len(set(conditions)) == 30 and {conditions.count(each) for each in conditions} == {2}
    assert abouts[0].group == abouts[1].group != abouts[2].group


def test_grey_stays_grey():
    assert corrupt(photo()[..., 0], "fog", 3).shape == (32, 40, 1)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: corrupt(photo(), "rain", 1), "Unknown corruption 'rain'.*fog"),
        (lambda: corrupt(photo(), "fog", 6), "1 to 5"),
        (lambda: corrupt(photo(size=(8, 8)), "fog", 1), "32×32"),
        (lambda: Corrupted([(images()[0], None)])[0], "cannot be corrupted"),
    ],
)
def test_bad_requests_are_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()
