"""The plain record that the middle layers exchange."""

import dataclasses
from typing import Self

import numpy as np

from gptbert.devices.sharding import on_mesh
from gptbert.errors import require
from gptbert.nn.config import Config, Execution
from gptbert.nn.network import Network, parameter_shapes
from gptbert.store.records import digest
from gptbert.store.weights import Params, checksums, flatten, on_host, unflatten
from gptbert.tasks.protocol import Task
from gptbert.text.tokenizer import Tokenizer

_BY_TOKEN = ("tokens/embedding", "lm/table", "lm/bias")


@dataclasses.dataclass(frozen=True, eq=False)
class ModelParts:
    config: Config
    params: Params = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    task: Task | None = None  # the owner of the `head` parameters
    seq_len: int | None = None  # where fine-tuning cut its inputs, so that prediction does the same
    stored_as: str = "float32"  # the type that released weights came in, which `export` gives back
    execution: Execution = dataclasses.field(default=Execution(), repr=False)

    def network(self, execution: Execution | None = None) -> Network:
        """The Flax module that `params` belong to."""
        head, spellings = self.task and self.task.head(self.config), self.config.filters and self.tokenizer.spellings
        return Network(self.config, head, execution or self.execution, spellings or None)

    @property
    def fingerprint(self) -> str:
        """Of all that decides what it computes."""
        return digest(
            [
                self.config,
                checksums(self.params),
                self.tokenizer.fingerprint,
                self.task,
                self.seq_len,
                str(self.execution.dtype),
            ]
        )

    def executed(self, execution: Execution) -> Self:
        """A copy that is computed so, with its parameters on that mesh."""
        assert execution.mesh is not None
        return dataclasses.replace(self, params=on_mesh(self.params, execution.mesh), execution=execution)

    def require_output_layer(self) -> None:
        require(
            "lm" in self.params or "lm" not in parameter_shapes(self.config),
            "This model's language-model head was never trained or was not saved; continue pretraining it first.",
        )

    def require_fits(self, tokens: int) -> None:
        context = self.config.context
        require(
            tokens <= context, f"A text of {tokens:,} tokens is longer than the context of {context:,}; shorten it."
        )

    def without_spare_rows(self) -> Self:
        """Released tables may be longer than the vocabulary."""
        known = len(self.tokenizer)
        flat = {name: leaf[:known] if name in _BY_TOKEN else leaf for name, leaf in flatten(self.params).items()}
        return dataclasses.replace(
            self, config=dataclasses.replace(self.config, vocab_size=known), params=unflatten(flat)
        )

    def with_vocabulary(self, tokenizer: Tokenizer, seed: int = 0) -> Self:
        """For a tokenizer that extends this model's. Old rows are kept, and so are old tokens' logits."""
        flat, draws, known = flatten(self.params), np.random.default_rng(seed), len(self.tokenizer)
        size = max(len(tokenizer), self.config.vocab_size)
        for name in filter(flat.__contains__, _BY_TOKEN):
            old = on_host(flat[name])
            # Round the mean, not zero: a trained model's logits can all be far below zero, and new tokens would win.
            noise = draws.normal(0, self.config.init_std * (old.ndim > 1), (len(tokenizer) - known, *old.shape[1:]))
            new = (old[:known].mean(axis=0) + noise).astype(old.dtype)
            flat[name] = np.concatenate([old[:known], new, old[len(tokenizer) :]])
        config = dataclasses.replace(self.config, vocab_size=size)
        return dataclasses.replace(self, config=config, params=unflatten(flat), tokenizer=tokenizer)
