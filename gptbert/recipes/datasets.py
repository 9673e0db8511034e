"""The data set that a run's settings describe, for a trainer or a loop of the user's own."""

from gptbert.devices import hosts
from gptbert.devices.connecting import connect
from gptbert.errors import require
from gptbert.recipes.finetuning import LabelledDataset
from gptbert.recipes.pretraining import CorpusDataset
from gptbert.train.dataset import Dataset
from gptbert.train.settings import Finetune, Pretrain


def dataset(settings: Pretrain | Finetune) -> Dataset:
    """The batches that `pretrain` or `finetune` would train on, with the `model` and `task` that they would start from.

    Only the settings of the model, the data and the batches are read.
    """
    require(isinstance(settings, Pretrain | Finetune), "Give the settings as a gptbert.Pretrain or a gptbert.Finetune.")
    connect()
    with hosts.together():
        return CorpusDataset(settings) if isinstance(settings, Pretrain) else LabelledDataset(settings)
