"""A tokenizer of format 1 has no usage: no truncation side, BOS token and so on. Its runs go on without one."""

from gptbert.tasks.parts import M, with_vocabulary
from gptbert.text.tokenizer import Tokenizer


def as_stored_without_usage(model: M, stored: Tokenizer | None, seed: int, is_trained: bool) -> M:
    if stored is None or stored.usage.recorded:
        return model
    ids = range(min(len(stored), len(model.tokenizer)))  # the task may have added tokens
    same = stored.tokens(ids) == model.tokenizer.tokens(range(len(model.tokenizer)))
    same &= is_trained or stored.lowercase == model.tokenizer.lowercase
    return with_vocabulary(model, stored, seed) if same else model
