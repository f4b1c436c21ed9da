"""The source model, read like any adapted one: the baseline."""

from sitta_sdk.engine.method import Method


class NoAdaptation(Method):
    name = "none"
    defaults = {}
