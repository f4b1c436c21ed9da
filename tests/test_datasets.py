import layouts
import numpy as np
import pytest
from layouts import CLASSES, IDS, SIZE, with_palette, write
from PIL import Image
from toys import photo

from sitta_sdk.evaluation import datasets
from sitta_sdk.evaluation.datasets import ImageFolder
from sitta_sdk.evaluation.metrics import VOID

EXPECTED = np.where(CLASSES == 255, VOID, CLASSES.astype(int))
BINARY = (IDS == 23).astype(np.uint8)


def folder(root, masks, images=("a.jpg",), **options):
    for name in images:
        write(root / "images" / name, photo(size=SIZE))
    (root / "masks").mkdir(exist_ok=True)
    for name, mask in masks.items():
        write(root / "masks" / name, mask)
    return ImageFolder(root / "images", root / "masks", **options)


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("a.png", CLASSES),
        ("a.PNG", with_palette(CLASSES)),
        ("a_manual1.gif", CLASSES),
        ("a-mask.TIFF", CLASSES),
        ("a.png", CLASSES.astype(np.uint16)),
        ("a.tif", CLASSES.astype(np.float32)),
        ("a.bmp", np.dstack([CLASSES] * 3)),
        ("a.png", Image.fromarray(CLASSES).convert("LA")),
    ],
)
def test_class_masks_read_alike_however_they_were_saved(tmp_path, name, mask):
    assert np.array_equal(folder(tmp_path, {name: mask})[0][1], EXPECTED)


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("a.png", BINARY),
        ("a.png", BINARY * 255),
        ("a.gif", BINARY * 255),
        ("a.gif", BINARY),
        ("a.png", BINARY.astype(bool)),
        ("a.png", BINARY.astype(np.uint16) * 65535),
        ("a.png", np.dstack([BINARY * 255] * 3)),
        ("a.png", with_palette(1 - BINARY, [255, 255, 255, 0, 0, 0])),
        ("a.png", with_palette(1 - BINARY, [200, 0, 0, 0, 0, 0])),
        ("a.png", with_palette(BINARY, [0, 0, 0, 128, 128, 128])),
    ],
)
def test_binary_masks_read_alike_however_they_were_saved(tmp_path, name, mask):
    assert np.array_equal(folder(tmp_path, {name: mask})[0][1], BINARY)


def test_255_is_void_if_any_mask_of_the_set_has_classes(tmp_path):
    dataset = folder(tmp_path, {"a.png": BINARY * 255, "b.png": BINARY}, ["a.jpg", "b.jpg"])
    assert np.array_equal(dataset[0][1], VOID * BINARY.astype(int))


def test_a_full_palette_is_read_by_index_though_two_colours_are_used(tmp_path):
    assert folder(tmp_path, {"a.png": with_palette(BINARY * 15)})[0][1].max() == 15


def test_options(tmp_path):
    assert np.array_equal(folder(tmp_path, {"a.png": IDS}, label_map="cityscapes")[0][1], EXPECTED)
    for options, values in (
        ({"label_map": {0: 255, 7: 1, 23: 0}}, {VOID, 0, 1}),
        ({"void": 7}, {VOID, 0, 23}),
        ({"classes": [7]}, {VOID, 7}),
    ):
        assert set(np.unique(folder(tmp_path, {}, **options)[0][1])) == values
    write(tmp_path / "valid/a_mask.gif", BINARY * 255)
    mask = folder(tmp_path, {}, valid=tmp_path / "valid")[0][1]
    assert np.array_equal(mask, np.where(BINARY, 23, VOID))
    assert [part.shape[:2] for part in folder(tmp_path, {}, size=(24, 30))[0]] == [(24, 30)] * 2


def test_names_pair_across_suffixes_subfolders_and_clutter(tmp_path):
    names = {"1_training.tif": "1_manual1.gif", "10.JPG": "10.png", "1_2.jpg": "1_2_gt.png"}
    names["b/çà 1.png"] = "b/c\u0327a\u0300 1.png"
    for clutter in ("images/.DS_Store", "masks/._10.png", "masks/Thumbs.db"):
        (tmp_path / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / clutter).write_text("clutter")
    dataset = folder(tmp_path, dict.fromkeys(names.values(), CLASSES), names)
    found = dict(zip(dataset.images, dataset.masks, strict=True))
    assert found == {tmp_path / "images" / a: tmp_path / "masks" / b for a, b in names.items()}


@pytest.mark.parametrize(
    ("masks", "images", "options", "message"),
    [
        ({"a.png": photo(size=SIZE)}, ["a.jpg"], {}, r"a\.png holds colours"),
        ({"a.jpg": CLASSES}, ["a.jpg"], {}, r"a\.jpg is a JPEG"),
        ({"a.tif": BINARY / np.float32(2)}, ["a.jpg"], {}, r"a\.tif holds fractions"),
        ({"a.png": IDS}, ["a.jpg", "b.jpg"], {}, r"b\.jpg has no mask"),
        ({"a_1.png": IDS, "a_2.png": IDS}, ["a_1.jpg"], {}, r"a_2\.png has no image"),
        ({"a_1st.png": IDS, "a_2nd.png": IDS}, ["a.jpg"], {}, "two masks.*mask_suffix"),
        ({"a.png": IDS}, ["a.jpg", "a.png"], {}, "fits both"),
        ({"a.png": IDS[:20]}, ["a.jpg"], {}, r"a\.png is 64×20.*64×48"),
        ({"a.png": IDS}, ["a.jpg"], {"label_map": {7: 0, 0: 1}}, r"a\.png holds the value 23"),
        (
            {
                "a.png": with_palette(BINARY, [0, 0, 0, 0, 128, 0]),
                "b.png": with_palette(BINARY * 2, [0, 0, 0, 128, 0, 0, 0, 128, 0]),
            },
            ["a.jpg", "b.jpg"],
            {},
            "one palette",
        ),
    ],
)
def test_faults_name_the_file(tmp_path, masks, images, options, message):
    with pytest.raises(ValueError, match=message):
        folder(tmp_path, masks, images, **options)[0]


def test_a_truncated_image_is_named(tmp_path):
    dataset = folder(tmp_path, {"a.png": IDS})
    dataset.images[0].write_bytes(dataset.images[0].read_bytes()[:700])
    with pytest.raises(ValueError, match=r"a\.jpg cannot be read"):
        dataset[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "read", "count"),
    [
        (layouts.cityscapes, datasets.cityscapes, 2),
        (layouts.acdc, datasets.acdc, 8),
        (layouts.gta5, datasets.gta5, 2),
        (layouts.archive, datasets.corrupted_archive, 2),
        (layouts.voc, datasets.voc, 2),
        (layouts.camvid, datasets.camvid, 2),
    ],
)
def test_published_layouts(tmp_path, make, read, count):
    with pytest.raises(FileNotFoundError, match="give the folder that holds"):
        read(tmp_path)
    dataset = read(make(tmp_path))
    assert len(dataset) == count
    for image, mask in dataset:
        assert image.shape == (*SIZE, 3) and np.array_equal(mask, EXPECTED)


def test_the_archive_tells_each_corruption(tmp_path):
    dataset = datasets.corrupted_archive(layouts.archive(tmp_path))
    found = [(each.corruption, each.severity, each.group) for each in map(dataset.about, (0, 1))]
    assert found == [("clean", 0, 0), ("gaussian_noise", 3, 0)]


def test_coco_keeps_voc_classes_and_the_first_instance(tmp_path):
    dataset = datasets.Coco(layouts.coco(tmp_path))
    assert len(dataset) == 1 and dataset[0][1][9, [5, 15, 30, 50]].tolist() == [15, 15, 8, 0]
    assert datasets.Coco(tmp_path, crop=24)[0][1].shape == (24, 24)


def test_real_retina_folders(data_root):
    drive, chase = data_root / "retina/DRIVE", data_root / "retina/CHASEDB"
    with pytest.raises(ValueError, match="two masks"):
        ImageFolder(chase / "images", chase / "manual")
    for dataset, count, values in (
        (ImageFolder(drive / "images", drive / "manual", valid=drive / "mask"), 40, [VOID, 0, 1]),
        (ImageFolder(chase / "images", chase / "manual", mask_suffix="_1stHO"), 28, [0, 1]),
    ):
        assert len(dataset) == count
        for _, mask in dataset:
            assert np.unique(mask).tolist() == values and 0.03 < (mask == 1).mean() < 0.15
