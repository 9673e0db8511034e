"""Runs that read a Hugging Face data set's labels as numbers, without the names that it declares."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def with_numbered_labels(settings: Any) -> Any:
    def plain(data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: plain(each) for name, each in data.items()}
        return list(data) if isinstance(getattr(data, "features", None), Mapping) else data

    return dataclasses.replace(settings, **{name: plain(getattr(settings, name)) for name in ("train", "dev", "test")})
