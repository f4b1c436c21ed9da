"""The methods, one a file. Listing one here registers it, with the tests and `tune` too."""

from sitta_sdk.engine.method import Method
from sitta_sdk.methods.adv import AdversarialInvariance
from sitta_sdk.methods.augco import AugmentationConsistency
from sitta_sdk.methods.auto import Auto
from sitta_sdk.methods.diou import DeepIoU
from sitta_sdk.methods.ent import EntropyMinimisation
from sitta_sdk.methods.none import NoAdaptation
from sitta_sdk.methods.pl import PseudoLabelling
from sitta_sdk.methods.ref import MaskRefinement
from sitta_sdk.methods.stats import Statistics

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        Auto,
        Statistics,
        NoAdaptation,
        EntropyMinimisation,
        PseudoLabelling,
        AugmentationConsistency,
        AdversarialInvariance,
        MaskRefinement,
        DeepIoU,
    )
}
