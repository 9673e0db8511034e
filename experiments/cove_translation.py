"""CoVe (McCann et al. 2017), section 5.1: the English-German translator whose encoder gives the context vectors.

    python experiments/cove_translation.py paper

One chip, under an hour by estimate. It reads DATA/multi30k and DATA/glove.840B.300d.txt.
"""

from typing import Any

from command import Arguments, published, tabulate

import gptbert as gb

TASK = gb.Translate(languages=("en", "de"))


def with_glove(arguments: Arguments) -> gb.Result:
    settings = gb.Finetune(
        arch="cove",
        task=TASK,
        train=f"{arguments.data}/multi30k/train.*",
        dev=f"{arguments.data}/multi30k/val.*",
        word_vectors=f"{arguments.data}/glove.840B.300d.txt",
        epochs=20,
        lr=1e-3,
        keep="best",
        out=f"{arguments.out}/pretrained/cove",
    )
    return gb.finetune(settings)


def at_budget(folder: str, arch: gb.Config, tokens: int, **settings: Any) -> gb.Result:
    """For comparisons with language models: a translator whose encoder reads that many tokens."""
    files = [f"{folder}/train.{language}.gz" for language in TASK.languages]
    tokenizer = gb.train_tokenizer(files, "wordpiece", arch.vocab_size, lowercase=False, documents="line")
    text = gb.Pretrain(arch="gpt-tiny", tokenizer=tokenizer, data=files[0], documents="line", holdout=0)
    (english,) = gb.prepare(text)["data"]
    # The cache ends each sentence with a mark, and a row also begins with one.
    settings |= {"epochs": tokens / (english["tokens"] + english["documents"]), "by_length": True}
    return gb.finetune(gb.Finetune(arch=arch, tokenizer=tokenizer, task=TASK, train=files, **settings))


def scored(arguments: Arguments, translator: gb.Result) -> gb.Table:
    def trial(method: str, **cell: Any) -> dict[str, float]:
        found = gb.evaluate(gb.Evaluate(model=translator.model, data=f"{arguments.data}/multi30k/test_2016_flickr.*"))
        return {"BLEU": found.metrics["bleu"] if method == "translator" else found.details["bleu_of_copying"]}

    table = arguments.sweep("cove_translation", trial, method=["translator", "copying the source"])
    table = table.show(title="CoVe: English to German, Multi30k test 2016").beside(
        published(["BLEU"], {"CoVe-S": [38.5]})
    )
    return table.noting(
        "Uncased BLEU, with every sign a word of its own; the paper does not give its tokeniser. One run.",
        "WordPiece, AdamW and greedy decoding, where the paper has words and SGD.",
    )


def experiment(arguments: Arguments) -> gb.Table:
    arguments.require("multi30k/train.*", "multi30k/test_2016_flickr.*", "glove.840B.300d.txt")
    return scored(arguments, with_glove(arguments))


if __name__ == "__main__":
    tabulate(experiment, seeds=None, flags={})
