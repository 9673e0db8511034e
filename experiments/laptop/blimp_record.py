"""A record to beat: the best BLiMP score from about an hour of pretraining on two CPU cores, on DATA/english_novels.

    python experiments/laptop/blimp_record.py

Tune on the first 100 pairs of each paradigm (`dev`), and report the other 900 (`test`).
The table has the short runs that chose the recipe, and then the record.
"""

import functools
import random
import re
from pathlib import Path
from typing import Any

from papers import Arguments, tabulate

import gptbert as gb

DEV_PAIRS = 100
ISOLATED = {"objective": gb.Causal(isolate_documents=True), "batch_size": 64, "seq_len": 32}
UNCASED = {"documents": "paragraph", "tokenizer": "wordpiece", "lowercase": True}
RECIPES: dict[str, dict[str, Any]] = {  # the short runs all read two million tokens
    "whole novels": {"arch": "gpt-modern-tiny", "steps": 1000},
    "sentences": {"arch": "gpt-modern-tiny", "steps": 1000},
    "isolated sentences": {"arch": "gpt-modern-tiny", "steps": 1000, **ISOLATED},
    "uncased paragraphs": {"arch": "gpt-modern-tiny", "steps": 1000, **UNCASED},
    "record": {"arch": "gpt-modern-mini", "steps": 5000, "precision": "bfloat16", **UNCASED},
}
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!Mr\.)(?<!Dr\.)(?<!St\.)(?<!Mrs\.) (?=[A-Z])")


def sentences(folder: str) -> list[dict[str, str]]:
    """Each is a document, so that the model learns how a sentence begins. Quotation marks and emphasis are dropped."""
    texts = (re.sub(r'["“”_]', "", path.read_text("utf-8-sig")) for path in sorted(Path(folder).glob("*.txt")))
    found = [{"text": sentence} for text in texts for sentence in _SENTENCE_END.split(" ".join(text.split()))]
    random.Random(0).shuffle(found)
    return found


def experiment(arguments: Arguments) -> gb.Table:
    def trial(recipe: str, seed: int, out: Any) -> dict[str, float]:
        novels, blimp = f"{arguments.data}/english_novels", f"{arguments.data}/blimp"
        data = sentences(novels) if "sentences" in recipe else novels
        model = gb.pretrain(gb.Pretrain(**RECIPES[recipe], data=data, validate_every=0, seed=seed, out=out)).model
        splits = {"dev": (0, DEV_PAIRS)} | ({"test": (DEV_PAIRS, None)} if recipe == "record" else {})
        # A few sentences are longer than those that the model was trained on.
        scoring = functools.partial(gb.Evaluate, model=model, data=blimp, seq_len=model.config.context)
        return {
            name: gb.evaluate(scoring(task=gb.prompting.Blimp(skip=skip), limit=limit)).metrics["accuracy"]
            for name, (skip, limit) in splits.items()
        }

    arguments.require("blimp", "english_novels")
    table = arguments.sweep("blimp_record", trial, recipe=list(RECIPES))
    return table.show(title="BLiMP after pretraining on the novels").beside({"5-gram, published": {"test": 0.612}})


if __name__ == "__main__":
    tabulate(experiment, seeds=1)
