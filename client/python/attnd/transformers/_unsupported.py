"""Reports model features that attnd cannot compute exactly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from attnd import Error


class UnsupportedFeatureError(Exception):
    """The message names the feature, as a phrase that completes "the model has ..."."""


@contextlib.contextmanager
def translate_unsupported(model_class_name: str) -> Iterator[None]:
    """Converts an `UnsupportedFeatureError` to an `attnd.Error` with code UNIMPLEMENTED."""
    try:
        yield
    except UnsupportedFeatureError as feature:
        raise Error(
            "UNIMPLEMENTED", f"attnd cannot serve {model_class_name} exactly: it has {feature}"
        ) from feature
