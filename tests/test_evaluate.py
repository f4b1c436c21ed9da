import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import write
from PIL import Image
from toys import Toy, images, labelled, wrapped

from sitta_sdk import Preprocess, TTASegmenter, compare, evaluate, tune
from sitta_sdk.evaluation.corruptions import Corrupted
from sitta_sdk.evaluation.datasets import ImageFolder
from sitta_sdk.evaluation.records import read_records
from sitta_sdk.evaluation.trials import search_space
from sitta_sdk.methods import METHODS


def figures(report):
    return {key: value for key, value in report.to_dict().items() if key != "seconds"}


def test_source_and_adapted_stand_side_by_side(tmp_path):
    report = evaluate(
        wrapped("stats"), labelled(), corruptions=["clean", "contrast"], severities=[2]
    )
    assert report.images == 12 and report.by_corruption["clean"]["source"].miou == 100
    gain = report.gain["miou_image"]
    assert gain.low < gain.value == report.adapted.miou_image - report.source.miou_image < gain.high
    assert report.harmed >= 50 and report.fallen_back == 0 and report.passes == 2
    assert "contrast 2" in str(report) and f"{report.adapted.miou:.2f}" in str(report)
    report.save(tmp_path / "report.json")
    assert (
        json.loads((tmp_path / "report.json").read_text())["source"]["miou"] == report.source.miou
    )


def test_a_bare_model_with_float_tensors_is_judged_at_the_labels_size():
    batch = images(3)
    labels = torch.nn.functional.interpolate(Toy()(batch), (64, 80), mode="bilinear").argmax(1)
    labels[:, :9] = 255
    assert evaluate(Toy(), torch.utils.data.TensorDataset(batch, labels)).source.miou == 100
    assert evaluate(Toy(), iter(zip(batch, labels[:, None], strict=True))).images == 3
    with pytest.raises(ValueError, match="cannot be corrupted"):
        evaluate(Toy(), list(zip(batch, labels, strict=True)), corruptions=["fog"])


@pytest.mark.parametrize("save", [lambda m: m, lambda m: Image.fromarray(m.astype(np.uint8) * 255)])
def test_binary_masks_are_judged_at_the_threshold(save):
    segmenter = wrapped("none", Toy(1), threshold=0.7)
    data = [(image, save(segmenter.predict(image).mask[0, 0].numpy())) for image, _ in labelled()]
    assert evaluate(segmenter, data).source.foreground_dice == 100
    assert evaluate(segmenter.with_options(threshold=0.3), data).source.miou < 90


def test_a_class_subset_is_averaged_alone():
    data = [(image, np.where(mask == 0, 1, mask)) for image, mask in labelled()]
    report = evaluate(wrapped("none"), data, classes=[2, 3])
    assert report.source.miou == 100 and np.isnan(report.source.iou_by_class[:2]).all()


def test_a_label_past_the_class_count_names_its_file(tmp_path):
    image, mask = labelled()[0]
    write(tmp_path / "images/a.png", image)
    write(tmp_path / "masks/a.png", mask + 2)
    with pytest.raises(ValueError, match=r"a\.png holds the label 5.*0 to 3"):
        evaluate(wrapped(), ImageFolder(tmp_path / "images", tmp_path / "masks"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        ([labelled()[0][0]], "pairs"),
        ([(labelled()[0][0], labelled()[0][0])], "has shape"),
        ([(labelled()[0][0], labelled()[0][1] / 255)], "fractions"),
    ],
)
def test_bad_datasets_are_refused(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(wrapped("none"), data)


def test_a_killed_run_goes_on_with_nothing_lost_or_counted_twice(tmp_path):
    class Killed(list):
        def __getitem__(self, index):
            if index == 4:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    with pytest.raises(KeyboardInterrupt):
        evaluate(wrapped(), Killed(labelled()), records=tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-20])
    assert len(list(read_records(tmp_path))) == 3

    resumed = evaluate(wrapped(), labelled(), records=tmp_path)
    assert figures(resumed) == figures(evaluate(wrapped(), labelled()))
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.iterdir()) == 2 + 6 + 1


def test_records_of_another_run_are_refused(tmp_path):
    evaluate(wrapped(), labelled(), records=tmp_path)
    other = Toy()
    other.head.bias.data += 1e-3
    for segmenter, data, options, message in (
        (wrapped(model=other), labelled(), {}, "other weights"),
        (wrapped(steps=2), labelled(), {}, "other settings"),
        (wrapped(preprocess=Preprocess()), labelled(), {}, "other settings"),
        (wrapped(), labelled(), {"void": 3}, "other scoring"),
        (wrapped(), labelled(5), {}, "other data"),
        (wrapped(), labelled()[::-1], {}, "other data"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluate(segmenter, data, records=tmp_path, **options)
    assert len(list(read_records(tmp_path))) == 6


def test_two_processes_give_the_result_of_one(tmp_path):
    script = tmp_path / "run.py"
    script.write_text(
        "import os, toys, sitta_sdk\n"
        "report = sitta_sdk.evaluate(toys.wrapped(), toys.labelled(5), records='records')\n"
        "report.save(os.environ['RANK'] + '.json')\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run([*command, script], cwd=tmp_path, env=environment, check=True, timeout=120)

    alone = evaluate(wrapped(), labelled(5)).to_dict()
    for rank in "01":
        shared = json.loads((tmp_path / f"{rank}.json").read_text())
        assert shared["images"] == 5
        assert shared["adapted"]["miou_image"] == pytest.approx(alone["adapted"]["miou_image"])
        assert shared["gain"]["miou"] == pytest.approx(alone["gain"]["miou"])
    lines = sorted(len(path.read_text().splitlines()) for path in (tmp_path / "records").iterdir())
    assert lines == [3, 4]


def test_compare_pairs_the_segmenters():
    named = {"pl": wrapped(), "same": wrapped(), "wild": wrapped(lr=1e6)}
    comparison = compare(named, labelled())
    assert figures(comparison["pl"]) == figures(evaluate(wrapped(), labelled()))
    assert str(comparison.differences["pl"]["same"]["miou"]) == "+0.00 [+0.00, +0.00]"
    assert comparison["wild"].fallen_back == 100
    assert comparison.differences["pl"]["wild"] == comparison["pl"].gain
    assert "pl over wild" in str(comparison)


def test_every_method_that_can_work_is_a_candidate():
    assert {each["method"] for each in search_space(wrapped())} == set(METHODS)
    space = search_space(wrapped(model=Toy(norm=torch.nn.Identity)))
    assert not any(each["method"] == "stats" or each.get("params") == "norm" for each in space)


def test_tune_scores_each_step_as_a_run_of_that_length_would(tmp_path):
    data = Corrupted(labelled(2), ["contrast"], [3])
    rates = [{"method": "pl", "lr": lr, "steps": 3} for lr in (0.05, 0.7, 0.0)]
    tuned = tune(
        wrapped(), data, corruptions=(), candidates=[*rates, {"method": "stats"}], search="grid"
    )
    assert tuned.trials.trials[0].score == evaluate(tuned, data).adapted.miou_image
    assert tuned.trials.trials[0].score == max(trial.score for trial in tuned.trials.trials)
    for trial in tuned.trials.trials:
        for steps, score in enumerate(trial.score_by_step if "lr" in trial.options else (), 1):
            rerun = wrapped(lr=trial.options["lr"], steps=steps)
            assert evaluate(rerun, data).adapted.miou_image == score

    tuned.save_settings(tmp_path)
    assert TTASegmenter.from_settings(Toy(), tmp_path).options == tuned.options
    assert str(tuned.trials).splitlines()[1].startswith(tuned.options.method)


def test_halving_costs_a_fifth_of_the_grid_and_shares_its_records(tmp_path):
    options = {"methods": ["none", "stats", "ent", "pl"], "steps": 1, "records": tmp_path}
    options |= {"budget": 30, "metric": "miou", "corruptions": ["contrast", "brightness"]}
    grid = tune(wrapped(), labelled(), search="grid", **options).trials
    records = len(list(read_records(tmp_path)))
    halving = tune(wrapped(), labelled(), **options).trials
    assert records == len(list(read_records(tmp_path))) == 30 * len(grid.trials)
    assert sum(trial.images for trial in halving.trials) <= records / 5
    assert halving.trials[0].score == grid.trials[0].score


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "f1"}, "Unknown metric"),
        ({"methods": ["tent"]}, "Unknown method"),
        ({"budget": 0}, "budget"),
    ],
)
def test_bad_searches_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tune(wrapped(), labelled(), **options)
