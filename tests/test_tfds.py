"""TensorFlow Datasets, through a data set of our own, in a process that must not import TensorFlow."""

import json
import os
import subprocess
import sys

SCRIPT = """
import json, sys
import tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True

class Pets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"text": tfds.features.Text(), "label": tfds.features.ClassLabel(names=["fox", "dog"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(40, True), "test": self._generate_examples(4, False)} | {
            "validation": self._generate_examples(10, True)
        }

    def _generate_examples(self, count, labelled):
        for index in range(count):
            text = f"The café has {['a fox', 'a dog'][index % 2]}."
            yield index, {"text": text, "label": index % 2 if labelled else -1}

import gptbert as gb, tiny
out = sys.argv[1]
base = gb.pretrain(tiny.settings("gpt", "tfds:pets", out + "/base", holdout=0.2))
tuning = dict(model=base.model, train="tfds:pets", epochs=0.5, out=out + "/tuned")
tuned = gb.finetune(gb.Finetune(**tuning))
errors = []
for dev in ("tfds:pets:test", "tfds:pets:nowhere"):
    try:
        gb.finetune(gb.Finetune(dev=dev, **tuning))
    except gb.UsageError as error:
        errors.append(str(error))
tokens = gb.prepare(tiny.settings("gpt", "tfds:pets", holdout=0))["data"][0]["tokens"]
assert "tensorflow" not in sys.modules
print(json.dumps([tokens, tuned.model.task.labels, tuned.count, errors]))
"""


def test_pretraining_and_fine_tuning_from_tfds_without_tensorflow(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"TFDS_DATA_DIR": str(tmp_path / "tfds"), "PYTHONPATH": os.path.dirname(__file__)}
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py", tmp_path], env=environment)
    tokens, labels, count, errors = json.loads(printed)
    assert tokens == 40 * (len("The café has a fox.".encode()) + 1)
    assert labels == ["fox", "dog"] and count == 10
    assert "has no label" in errors[0] and "nowhere" in errors[1]
