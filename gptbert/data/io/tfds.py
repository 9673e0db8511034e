"""TensorFlow Datasets, read without TensorFlow."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from gptbert.data.io.files import TFDS_PREFIX, is_tfds
from gptbert.data.io.records import Record, named_record
from gptbert.errors import UsageError, require


def is_whole_data_set(source: object) -> bool:
    return is_tfds(source) and str(source).count(":") == 1


def held_out_source(source: Any, split: str = "validation") -> Any:
    """For scoring, a data set named without a split means a held-out split and not its training one."""
    return f"{source}:{split}" if is_whole_data_set(source) else source


def dev_splits(source: str) -> list[str]:
    """MNLI has two, and CoNLL-2003 calls its one `dev`."""
    return sorted(split for split in TfdsSource(source, opened=False).splits if split.startswith(("validation", "dev")))


class TfdsSource:
    """`tfds:NAME[:SPLIT]`, downloaded and prepared if need be, under TFDS_DATA_DIR."""

    def __init__(self, source: str, opened: bool = True) -> None:
        self._source = source
        name, _, split = source.removeprefix(TFDS_PREFIX).partition(":")
        try:
            tfds = importlib.import_module("tensorflow_datasets")
        except ImportError as error:
            raise UsageError(f"{source} needs TensorFlow Datasets; install gptbert with its tfds extra.") from error
        try:
            with contextlib.redirect_stdout(sys.stderr):
                builder = _prepared_builder(tfds, name)
                if split == "validation" and split not in (splits := list(builder.info.splits)):
                    split = "dev" if "dev" in splits else "test" if splits == ["test"] else split
                self._examples = builder.as_data_source(split=split or "train") if opened else []
        except ImportError as error:
            raise UsageError(
                f"Building {name} needs a package that is not installed ({str(error).strip().splitlines()[0]}). "
                "Install it, or point TFDS_DATA_DIR at a copy prepared with file_format=array_record."
            ) from error
        except Exception as error:  # builders raise whatever their downloads do
            raise UsageError(f"TFDS cannot provide {source}: {str(error).strip()[:300]}") from error
        self._labels = {
            key: tuple(feature.names) for key, feature in builder.info.features.items() if hasattr(feature, "names")
        }
        self.splits = list(builder.info.splits)
        self.identity = [builder.info.full_name, split, len(self._examples), int(builder.info.dataset_size)]

    def records(self) -> Iterator[Record]:
        for number, fields in enumerate(self._examples, 1):
            yield named_record(f"{self._source}, example {number},", fields, self._labels)


def _prepared_builder(tfds: Any, name: str) -> Any:
    try:
        builder = tfds.builder(name)
    except tfds.core.registered.DatasetNotFoundError:  # the older builders register only when imported
        importlib.import_module("tensorflow_datasets.text")
        builder = tfds.builder(name)
    if not builder.is_prepared():
        builder.download_and_prepare(file_format="array_record")
    require(builder.info.file_format.value != "tfrecord", "the prepared copy is TFRecord; prepare it as array_record.")
    return builder
