"""TensorFlow Datasets, read without TensorFlow."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gptbert.console import note_once
from gptbert.data.io.files import TFDS_PREFIX, is_tfds
from gptbert.data.io.records import Record, named_record
from gptbert.data.io.tfds_builders import prepared_builder
from gptbert.data.io.tfrecords import read_tfrecords
from gptbert.errors import UsageError, require
from gptbert.store.files import as_path

# A version is three numbers or stars, and a builder's arguments may follow it. A split may hold colons: `train[:5%]`.
_NAME_AND_SPLIT = re.compile(r"([^:]*(?::[\d*]+\.[\d*]+\.[\d*]+(?:/[^:]*)?)?)(?::(.*))?", re.DOTALL)


def _name_and_split(source: str) -> tuple[str, str]:
    name, split = _NAME_AND_SPLIT.fullmatch(source.removeprefix(TFDS_PREFIX)).groups("")  # type: ignore[union-attr]
    require(name, f"{source} names no data set; give tfds:NAME[:VERSION][:SPLIT].")
    require(
        not re.match(r"[\d*]+(\.|:)|\*", split),
        f"The version in {source} needs three parts, as in 3.0.1 or 3.*.*; give tfds:NAME[:VERSION][:SPLIT].",
    )
    return name, split


def is_whole_data_set(source: object) -> bool:
    return is_tfds(source) and not _name_and_split(str(source))[1]


def held_out_source(source: Any, split: str = "validation") -> Any:
    """For scoring, a data set named without a split means a held-out split and not its training one."""
    return f"{source.removesuffix(':')}:{split}" if is_whole_data_set(source) else source


def splits_of(source: str) -> list[str]:
    return list(_builder(source).info.splits)


def dev_splits(source: str) -> list[str]:
    """MNLI has two, and CoNLL-2003 calls its one `dev`."""
    return sorted(split for split in splits_of(source) if split.startswith(("validation", "dev")))


@contextlib.contextmanager
def _providing(source: str) -> Iterator[Any]:
    """Round any work of TFDS's, whose module it yields."""
    try:
        tfds = importlib.import_module("tensorflow_datasets")
    except ImportError as error:
        raise UsageError(f"{source} needs TensorFlow Datasets; install gptbert with its tfds extra.") from error
    try:
        yield tfds
    except UsageError:
        raise
    except ImportError as error:
        raise UsageError(
            f"{source} needs a package that is not installed ({str(error).strip().splitlines()[0]}). "
            "Install it, or set TFDS_DATA_DIR to the folder or bucket of a prepared copy."
        ) from error
    except Exception as error:  # builders raise whatever their downloads do
        raise UsageError(f"TFDS cannot provide {source}: {' '.join(str(error).split())[:300]}") from error


def _builder(source: str) -> Any:
    with _providing(source) as tfds, contextlib.redirect_stdout(sys.stderr):
        return prepared_builder(tfds, _name_and_split(source)[0])


class TfdsSource:
    """`tfds:NAME[:VERSION][:SPLIT]`, under TFDS_DATA_DIR."""

    def __init__(self, source: str) -> None:
        self._source, (name, split) = source, _name_and_split(source)
        self._builder = _builder(source)
        info = self._builder.info
        if split == "validation" and split not in info.splits:
            split = "dev" if "dev" in info.splits else "test" if list(info.splits) == ["test"] else split
        self._split = split or "train"
        require(
            not re.fullmatch(r"[\w-]+", self._split) or self._split in (*info.splits, "all"),
            f"{name} has no split {self._split!r}; name one of {', '.join(info.splits)}, as in tfds:{name}:SPLIT.",
        )
        with _providing(source):
            self._shards = info.splits[self._split].file_instructions
        self._classes = {key: tuple(each.names) for key, each in info.features.items() if hasattr(each, "names")}
        self.identity = [info.full_name, split, sum(shard.take for shard in self._shards), int(info.dataset_size)]

    @property
    def describes_itself(self) -> bool:
        """A copy from before TFDS 4 does not, and so needs its builder."""
        return (as_path(str(self._builder.data_dir)) / "features.json").exists()

    def __getstate__(self) -> dict[str, Any]:
        """For a worker process, which opens this very folder and so needs neither the builder's code nor a search."""
        folder = str(self._builder.data_dir)
        return {name: value for name, value in vars(self).items() if name != "_data_source"} | {"_builder": folder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _providing(state["_source"]) as tfds:
            vars(self).update(state, _builder=tfds.builder_from_directory(state["_builder"]))

    def shard_sizes(self) -> list[int]:
        """Roughly, in bytes."""
        info = self._builder.info
        return [int(info.dataset_size) * shard.take // info.splits.total_num_examples for shard in self._shards]

    def files(self) -> list[Path]:
        """The split's shards, and the descriptions of its features and classes."""
        shards = [as_path(shard.filename) for shard in self._shards]
        folder = as_path(str(self._builder.data_dir))
        return sorted({*shards, *folder.glob("*.json"), *folder.glob("*.txt")})

    def records(self, labels: Collection[str] = (), shard: int | None = None) -> Iterator[Record]:
        """Users cannot edit the rows. So if a column among `labels` is needed, those without one are left out."""
        wanted = set(map(str.casefold, labels))
        columns = [name for name in self._builder.info.features if name.casefold() in wanted]
        columns = [name for name in columns if name in self._classes or name == "label"]
        hidden, number, skipped = self._hides_labels(), 0, 0
        before = sum(each.take for each in self._shards[: shard or 0])
        try:
            for number, fields in enumerate(self._examples(shard), 1):
                fields = fields | {"label": None} if hidden else fields
                record = named_record(f"{self._source}, example {before + number},", fields, self._classes)
                if any(record.fields[name] is None for name in columns) or (columns and _is_empty(fields)):
                    skipped += 1
                else:
                    yield record
            require(
                not number or skipped < number,
                f"{self._source} has no labels, so it can be neither trained on nor scored. It is for predict.",
            )
        finally:  # a limit may stop the reading early
            if 0 < skipped < number:
                note_once(f"{self._source}: skipped {skipped:,} of {number:,} examples, which are empty or unlabelled.")

    def _hides_labels(self) -> bool:
        """Where labels are plain numbers, as in STS-B, -1 may be a true one. In every row, it stands for none."""
        numeric = "label" in self._builder.info.features and "label" not in self._classes
        return numeric and all(np.array_equal(fields["label"], -1) for fields in self._examples())

    @functools.cached_property
    def _data_source(self) -> Any:
        return self._builder.as_data_source(split=self._split)

    def _examples(self, shard: int | None = None) -> Iterator[dict[str, Any]]:
        """Of one shard, or of all."""
        info, shards = self._builder.info, self._shards if shard is None else [self._shards[shard]]
        with _providing(self._source):
            if info.file_format.value != "tfrecord":
                first = sum(each.take for each in self._shards[: shard or 0])
                numbers = range(first, first + sum(each.take for each in shards))
                yield from map(self._data_source.__getitem__, numbers)
                return
            for each in shards:
                records = read_tfrecords(as_path(each.filename), each.skip, each.take)
                yield from map(info.features.deserialize_example_np, records)


def _is_empty(fields: dict[str, Any]) -> bool:
    return all(isinstance(value, bytes | str | list | np.ndarray) and not len(value) for value in fields.values())
