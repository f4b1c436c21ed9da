"""Small trees of files in the layouts of the published datasets."""

import json

import numpy as np
from PIL import Image
from toys import photo

SIZE = (48, 64)
# Road, sky and an unlabelled corner in Cityscapes' ids, and as its training classes.
IDS = np.repeat([[7], [23]], 24, axis=0).repeat(64, axis=1).astype(np.uint8)
IDS[:4, :4] = 0
CLASSES = np.select([IDS == 7, IDS == 23], [0, 10], 255).astype(np.uint8)
COLOURS = np.random.default_rng(0).integers(0, 256, 768).tolist()


def write(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = content if isinstance(content, Image.Image) else Image.fromarray(content)
    image.save(path, **options)


def with_palette(indices, colours=COLOURS):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    return image


def cityscapes(root):
    for seed, name in enumerate(("val/ulm/ulm_000001_000019", "val/bonn/bonn_000000_000019")):
        write(root / f"leftImg8bit/{name}_leftImg8bit.png", photo(seed, SIZE))
        write(root / f"gtFine/{name}_gtFine_labelIds.png", IDS)
        write(root / f"gtFine/{name}_gtFine_color.png", photo(seed, SIZE))
        (root / f"gtFine/{name}_gtFine_polygons.json").write_text("{}")
    return root


def acdc(root):
    for condition in ("fog", "night", "rain", "snow"):
        for seed, split in enumerate(("train", "val")):
            name = f"{condition}/{split}/GOPR0475/GOPR0475_frame_000041"
            write(root / f"rgb_anon/{name}_rgb_anon.png", photo(seed, SIZE))
            write(root / f"gt/{name}_gt_labelTrainIds.png", CLASSES)
    return root


def gta5(root):
    for number in (1, 2):
        write(root / f"images/{number:05}.png", photo(number, SIZE))
        write(root / f"labels/{number:05}.png", with_palette(IDS))
    return root


def archive(root):
    write(root / "labels/0.png", CLASSES)
    for seed, name in enumerate(("0", "gaussian_noise_s3_0")):
        write(root / f"images/{name}.png", photo(seed, SIZE))
    return root


def voc(root):
    base = root / "VOCdevkit/VOC2012"
    for name in ("2007_000033", "2007_000042"):
        write(base / f"JPEGImages/{name}.jpg", photo(0, SIZE))
        write(base / f"SegmentationClass/{name}.png", with_palette(CLASSES))
    (base / "ImageSets/Segmentation").mkdir(parents=True)
    (base / "ImageSets/Segmentation/val.txt").write_text("2007_000033\n2007_000042\n")
    return root


def camvid(root):
    for name in ("0001TP_008550", "Seq05VD_f00000"):
        write(root / f"test/{name}.png", photo(0, SIZE))
        write(root / f"testannot/{name}.png", np.minimum(CLASSES, 11))
    return root


def coco(root):
    """A person over a cat beside a toaster, and an image with too small a cat."""

    def box(key, image, category, left, right):
        outline = [left, 0, right, 0, right, 48, left, 48]
        shape = {"segmentation": [outline], "area": 48 * (right - left), "iscrowd": 0}
        return {"id": key, "image_id": image, "category_id": category} | shape

    images = [{"id": n, "file_name": f"{n}.jpg", "height": 48, "width": 64} for n in (1, 2)]
    boxes = [box(1, 1, 1, 0, 20), box(2, 1, 17, 10, 40), box(3, 1, 80, 40, 64), box(4, 2, 17, 0, 9)]
    for image in images:
        write(root / "val2017" / image["file_name"], photo(0, SIZE))
    (root / "annotations").mkdir()
    content = {"images": images, "annotations": boxes, "categories": []}
    (root / "annotations/instances_val2017.json").write_text(json.dumps(content))
    return root
