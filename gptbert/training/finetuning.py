"""Fine-tuning: from settings to a job for the loop."""

import dataclasses
import hashlib
import math

import numpy as np

from gptbert.console import note
from gptbert.data.building import SAMPLE_CHARACTERS
from gptbert.data.examples import Example, read_examples
from gptbert.data.order import hashed, shuffled
from gptbert.data.tfds import TfdsSource, held_out_source
from gptbert.errors import require
from gptbert.inference.predicting import run_rows
from gptbert.store.files import PathLike
from gptbert.store.weights import Params
from gptbert.tasks.formats import collate, with_format_tokens
from gptbert.tasks.protocol import Batch, Layout, Row, Supervised
from gptbert.text.tokenizer import Tokenizer
from gptbert.text.training import VocabularyKind, train_vocabulary
from gptbert.training.job import Job, Result, Validation
from gptbert.training.recipes import finetuning_recipe
from gptbert.training.run_folder import RunFolder
from gptbert.training.running import run_job
from gptbert.training.settings import Finetune
from gptbert.training.start import check_coverage, starting_model, text_encoding
from gptbert.training.step import Program


def finetune(settings: Finetune) -> Result:
    """Trains, or resumes, the run in `settings.out`. The model and its metrics are those of the last step."""
    folder = RunFolder(settings.out)
    return run_job(settings, finetuning_job(settings, folder), folder)


def finetuning_job(settings: Finetune, folder: RunFolder | None = None) -> Job:
    require(settings.epochs > 0, "epochs must be above 0.")
    train, dev_source = _read(settings, settings.train, settings.limit), _dev_source(settings)
    dev = [] if dev_source is None else _read(settings, dev_source, None)

    def train_on_texts(kind: VocabularyKind, size: int, lowercase: bool) -> Tokenizer:
        texts = [text for example in train for text in example.texts]
        return train_vocabulary(texts[:: 1 + sum(map(len, texts)) // SAMPLE_CHARACTERS], kind, size, lowercase)

    model, identity = starting_model(settings, train_on_texts, folder)
    model = model.with_vocabulary(with_format_tokens(model.tokenizer, model.config), settings.seed)
    task, recipe = (
        settings.task.fitted(train, model.config),
        finetuning_recipe(model.config).overridden(settings, model.config),
    )
    model = dataclasses.replace(
        model,
        params={name: part for name, part in model.params.items() if name != "head"},
        task=task,
        seq_len=recipe.seq_len,
    )
    layout = Layout(model.config, model.tokenizer, recipe.seq_len)
    train_rows, dev_rows = _encode(task, train, layout, "training"), _encode(task, dev, layout, "dev")
    check_coverage(
        model.tokenizer, np.concatenate([row.arrays["tokens"].ravel() for row in train_rows]), str(settings.train)
    )
    size, steps_per_epoch = recipe.batch_size, math.ceil(len(train_rows) / recipe.batch_size)

    def batch(done: int) -> Batch:
        epoch, place = divmod(done, steps_per_epoch)
        places = np.arange(place * size, min((place + 1) * size, len(train_rows)))
        order = shuffled(places, len(train_rows), hashed(settings.seed, "examples", epoch))
        return collate([train_rows[index] for index in order], recipe.seq_len)

    def validate(program: Program, params: Params) -> Validation:
        if not dev:
            return Validation()
        outputs = run_rows(
            program.network, params, task.outputs, dev_rows, recipe.seq_len, -(-size // program.microbatches)
        )
        scores = task.score(task.decode(outputs, dev), dev)
        cut = f"{sum(row.truncated for row in dev_rows):,} cut to {recipe.seq_len} tokens"
        return Validation(
            scores.metrics,
            len(dev),
            f"the last step's model on {len(dev):,} examples of {dev_source}, {cut}; {scores.protocol}",
        )

    return Job(
        start=model,
        task=task,
        recipe=recipe,
        steps=max(1, round(settings.epochs * steps_per_epoch)),
        batch=batch,
        validate=validate,
        validate_every=steps_per_epoch,
        identity=identity
        | {"epochs": settings.epochs, "train": _fingerprint(train_rows), "dev": _fingerprint(dev_rows)},
    )


def _dev_source(settings: Finetune) -> PathLike | None:
    """A whole TFDS data set brings its own."""
    whole = held_out_source(settings.train) != settings.train
    if settings.dev is None and whole and "validation" in TfdsSource(str(settings.train)).splits:
        return held_out_source(settings.train)
    return held_out_source(settings.dev)


def _read(settings: Finetune, source: PathLike, limit: int | None) -> list[Example]:
    columns = (settings.text,) if isinstance(settings.text, str) else settings.text
    return read_examples(source, columns, settings.label, text_encoding(settings.encoding), limit)


def _encode(task: Supervised, examples: list[Example], layout: Layout, name: str) -> list[Row]:
    rows = task.encode(examples, layout)
    if truncated := sum(row.truncated for row in rows):
        note(f"{truncated:,} of {len(rows):,} {name} examples are cut to {layout.seq_len} tokens.")
    if empty := [example for example in examples if not all(example.texts)]:
        note(f"{empty[0].where} has an empty text, as do {len(empty) - 1:,} other {name} examples.")
    return rows


def _fingerprint(rows: list[Row]) -> dict[str, int | str]:
    checksum = hashlib.sha256()
    for row in rows:
        checksum.update(b"".join(np.asarray(array).tobytes() for array in row.arrays.values()))
    return {"fingerprint": checksum.hexdigest()[:16], "examples": len(rows)}
