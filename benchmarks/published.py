"""The paper's figures, to print beside measured ones."""

# fmt: off
SETUPS = (
    "ent all", "ent norm", "pl all ce", "pl all iou", "pl norm ce", "pl norm iou",
    "ref all ce", "ref all iou", "ref norm ce", "ref norm iou",
    "augco all ce", "augco all iou", "augco norm ce", "augco norm iou",
    "adv all", "adv norm", "diou all", "diou norm",
)
_TABLE_1 = (
    35.18, 35.58, 35.54, 37.21, 35.60, 37.09, 35.18, 38.69, 36.88, 36.50,
    35.27, 35.66, 35.35, 35.39, 35.20, 35.20, 35.18, 35.18,
)
_TABLE_3 = (
    56.97, 56.75, 57.17, 57.99, 57.10, 58.30, 56.24, 57.31, 56.56, 57.16,
    55.40, 55.59, 55.30, 56.30, 55.16, 55.16, 55.61, 55.74,
)
METRICS = ("miou_image", "miou_class", "miou", "dice", "accuracy")
_COLUMNS = ("none", "ref", "pl", "ent", "augco")
_TABLE_2 = {
    "cityscapes": (
        (34.40, 34.72, 37.14, 35.12, 35.52), (28.71, 28.65, 30.70, 29.09, 29.53),
        (42.90, 40.37, 43.28, 43.41, 44.05), (55.78, 52.53, 56.04, 56.17, 56.89),
        (86.54, 83.92, 87.15, 87.30, 87.50),
    ),
    "acdc-fog": (
        (32.03, 35.99, 35.68, 33.92, 31.82), (24.87, 27.29, 27.52, 26.00, 24.69),
        (37.65, 38.36, 39.39, 39.15, 37.61), (51.42, 51.12, 53.29, 52.68, 51.51),
        (73.23, 84.11, 75.51, 75.91, 66.63),
    ),
    "acdc-night": (
        (13.60, 14.12, 15.09, 14.13, 14.15), (10.77, 10.96, 11.53, 10.68, 11.01),
        (15.79, 13.77, 15.11, 15.53, 16.25), (24.38, 21.29, 23.49, 23.74, 24.98),
        (52.09, 52.47, 51.86, 52.82, 53.09),
    ),
    "acdc-rain": (
        (33.52, 35.60, 37.16, 35.05, 34.50), (26.15, 27.40, 28.47, 26.89, 26.73),
        (36.93, 36.21, 37.61, 37.53, 37.98), (48.92, 47.52, 49.44, 49.23, 50.25),
        (84.56, 84.22, 85.65, 86.13, 84.74),
    ),
    "acdc-snow": (
        (31.54, 35.60, 34.15, 31.87, 31.81), (25.28, 28.09, 27.16, 25.38, 25.45),
        (35.30, 37.89, 36.64, 35.34, 35.40), (48.46, 50.35, 50.00, 48.51, 48.53),
        (73.17, 81.52, 74.48, 73.66, 73.45),
    ),
}
_TABLE_4 = {
    "voc": (
        (77.00, 77.62, 79.67, 78.85, 77.75), (63.38, 63.38, 66.90, 65.38, 63.10),
        (77.20, 77.78, 77.55, 77.01, 76.01), (86.16, 86.66, 86.47, 86.05, 85.54),
        (94.69, 95.18, 94.68, 94.69, 94.76),
    ),
}
# fmt: on


def _by_method(table: dict) -> dict[tuple[str, str, str], float]:
    return {
        (dataset, metric, method): value
        for dataset, rows in table.items()
        for metric, row in zip(METRICS, rows, strict=True)
        for method, value in zip(_COLUMNS, row, strict=True)
    }


PUBLISHED = {
    "gta5": {
        "numbers": (1, 2),
        "setups": {"none": 35.18} | dict(zip(SETUPS, _TABLE_1, strict=True)),
        "tests": _by_method(_TABLE_2),
        "refiner_targets": {"predictions": 38.63, "labels": 38.69},
    },
    "coco": {
        "numbers": (3, 4),
        "setups": {"none": 55.01} | dict(zip(SETUPS, _TABLE_3, strict=True)),
        "tests": _by_method(_TABLE_4),
        "refiner_targets": {"predictions": 57.31, "labels": 55.88},
    },
}
