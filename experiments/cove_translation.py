"""CoVe (McCann et al. 2017), section 5.1: the English-German translator whose encoder gives the context vectors.

    python experiments/cove_translation.py smoke|small|paper

smoke: seconds. small: two cores, about 25 minutes. paper: one chip, under an hour; it reads DATA/glove.840B.300d.txt.
"""

from typing import Any

from scales import Scale, published, tabulate

import gptbert as gb

TASK = gb.Translate(languages=("en", "de"))


def at_budget(scale: Scale, corpus: str) -> gb.Result:
    """The encoder reads as many tokens as the language models of elmo_comparison.py do."""
    return translator(scale, corpus, scale.at_budget("cove"), f"{scale.out}/pretrained/equal-cove")


def translator(scale: Scale, corpus: str, run: dict[str, Any], out: str, seed: int = 0) -> gb.Result:
    """`run` has the architecture, and the steps, batch size and sequence length whose product is the budget."""
    files = [f"{scale.data}/{corpus}/train.{language}.gz" for language in TASK.languages]
    arch, limit = run["arch"], scale.pick(200, None, None)
    tokenizer = gb.train_tokenizer(files, "wordpiece", arch.vocab_size, lowercase=False, documents="line", limit=limit)
    text = gb.Pretrain(arch="gpt-tiny", tokenizer=tokenizer, data=files[0], documents="line", holdout=0, limit=limit)
    (english,) = gb.prepare(text)["data"]
    # The cache ends each sentence with a mark, and a row also begins with one.
    epochs = run["steps"] * run["batch_size"] * run["seq_len"] / (english["tokens"] + english["documents"])
    return gb.finetune(
        gb.Finetune(
            arch=arch,
            tokenizer=tokenizer,
            task=TASK,
            train=files,
            limit=limit,
            epochs=epochs,
            by_length=True,
            batch_size=scale.pick(8, 64, 1024),
            lr=scale.pick(5e-3, 5e-3, 1e-3),
            seed=seed,
            out=out,
        )
    )


def with_glove(scale: Scale) -> gb.Result:
    data, vectors = f"{scale.data}/multi30k", f"{scale.data}/glove.840B.300d.txt"
    files: dict[str, Any] = {"train": f"{data}/train.*", "dev": f"{data}/val.*", "word_vectors": vectors}
    out = f"{scale.out}/pretrained/cove"
    return gb.finetune(gb.Finetune(arch="cove", task=TASK, **files, epochs=20, lr=1e-3, keep="best", out=out))


def experiment(scale: Scale) -> gb.Table:
    def trial(method: str, **cell: Any) -> dict[str, float]:
        model = (with_glove(scale) if scale.name == "paper" else at_budget(scale, "multi30k")).model
        data = f"{scale.data}/multi30k/test_2016_flickr.*"
        found = gb.evaluate(gb.Evaluate(model=model, data=data, limit=scale.pick(8, None, None)))
        return {"BLEU": found.metrics["bleu"] if method == "translator" else found.details["bleu_of_copying"]}

    scale.require("multi30k/train.*", "multi30k/test_2016_flickr.*", *scale.pick([], [], ["glove.840B.300d.txt"]))
    table = scale.sweep("cove_translation", trial, seeds=1, method=["translator", "copying the source"])
    small = "96 cells in each direction, where the paper has 300, over learned vectors in place of GloVe's."
    return (
        table.show(title="CoVe: English to German, Multi30k test 2016")
        .beside(published(["BLEU"], {"CoVe-S": [38.5]}))
        .noting(
            "Uncased BLEU, with every sign a word of its own; the paper does not give its tokeniser. One run.",
            f"WordPiece, AdamW and greedy decoding, where the paper has words and SGD. {scale.pick('', small, '')}",
        )
    )


if __name__ == "__main__":
    tabulate(experiment)
