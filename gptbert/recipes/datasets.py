"""The data set that a run's settings describe, for a trainer or a loop of the user's own."""

from typing import Any

from gptbert.devices import hosts
from gptbert.devices.connecting import connect
from gptbert.errors import require
from gptbert.recipes import finetuning, pretraining
from gptbert.recipes.finetuning import LabelledDataset
from gptbert.recipes.pretraining import CorpusDataset
from gptbert.train.dataset import Dataset
from gptbert.train.earlier import earlier_run
from gptbert.train.settings import Finetune, Pretrain


def dataset(settings: Pretrain | Finetune) -> Dataset:
    """Returns the batches that `pretrain` or `finetune` would train on, with their starting `model` and `task`.

    Only the settings of the model, the data and the batches are read.
    """
    require(isinstance(settings, Pretrain | Finetune), "Give the settings as a gptbert.Pretrain or a gptbert.Finetune.")
    connect()
    with hosts.together():
        earlier = earlier_run(settings)
        return (
            CorpusDataset(settings, earlier) if isinstance(settings, Pretrain) else LabelledDataset(settings, earlier)
        )


def inspect(settings: Pretrain | Finetune, step: int = 1) -> list[dict[str, Any]]:
    """Returns the examples in the batch of `step` as the model sees them. Steps count from 1, as in the log."""
    require(1 <= step < 2**32, f"Steps count from 1, as in metrics.jsonl; got {step}.")
    return finetuning.inspect(settings, step) if isinstance(settings, Finetune) else pretraining.inspect(settings, step)
