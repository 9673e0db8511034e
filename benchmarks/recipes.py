"""The fine-tunings that both sides run: AdamW, batches of 32, 10% warm-up and linear decay."""

from typing import NamedTuple

MINILM, BERT_TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"


class Recipe(NamedTuple):
    title: str
    model: str
    task: str
    metric: str
    epochs: int
    lr: float
    columns: tuple[int, int, int]  # the two texts and the label


RECIPES = {
    "stsb": Recipe("BERT-Tiny on STS-B", BERT_TINY, "regress", "pearson", 4, 3e-4, (7, 8, 9)),
    "mrpc": Recipe("MiniLM on MRPC", MINILM, "classify", "accuracy", 3, 5e-5, (3, 4, 0)),
}
