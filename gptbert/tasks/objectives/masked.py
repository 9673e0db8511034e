"""BERT's objective: masked tokens, with or without a task on sentence pairs.

Axes: B rows, T positions, P predictions in a row.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gptbert.data.tokens.layout import WORD
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream
from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.nn.network import Network
from gptbert.settings import check_fields, setting
from gptbert.tasks.base import Batch, Layout, Objective, Term
from gptbert.tasks.objectives import masking
from gptbert.tasks.objectives.documents import ISOLATION_HELP, framed_documents, require_documents
from gptbert.tasks.objectives.pairs import draw_pairs
from gptbert.tasks.parts import ModelParts

Unit = Literal["token", "word", "ngram", "span"]
# From token ids and word numbers to unit numbers, all [B, T]. A run of one number is a unit; -1 is never chosen.
UnitRule = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Masked(Objective):
    """Masked language modelling (MLM), with an optional sentence-pair task."""

    unit: Unit | UnitRule = setting(
        "token", "The masking unit. word is whole-word masking.", flag="masking", parse=Unit
    )
    rate: float = setting(
        0.15,
        "The masking rate (MLM probability): the fraction of tokens that are predicted.",
        low=0.001,
        high=1,
        flag="mask_rate",
    )
    mix: tuple[float, ...] = setting(
        (0.8, 0.1, 0.1),
        "The fractions of those tokens that become [MASK], become a random token, and stay.",
        low=0,
        flag="mask_mix",
    )
    lengths: tuple[int, ...] = setting(
        (),
        "The possible span lengths in words: by default 1 to 3 for ngram, 1 to 10 for span.",
        low=1,
        flag="unit_lengths",
    )
    length_weights: tuple[float, ...] = setting(
        (),
        "Their sampling weights: by default 1/n for ngram (ALBERT), 0.8^n for span (SpanBERT).",
        low=0,
        flag="unit_weights",
    )
    replace_by: Literal["token", "unit"] | None = setting(
        None, "Draw from the mix for each token or for each unit. The default is token, except for span."
    )
    sentence_task: Literal["nsp", "sop", "none"] = setting(
        "nsp", "Next-sentence prediction (NSP), sentence-order prediction (SOP), or none."
    )
    short_pairs: float | None = setting(
        None, "The fraction of sentence pairs that are shortened, as in BERT; by default 0.1.", low=0, high=1
    )
    next_token: bool | None = setting(
        None,
        "Predict each mask from the position before it (masked next-token prediction). By default the model goes on "
        "as it was trained, and a new encoder predicts at the mask.",
    )
    isolate_documents: bool = setting(False, ISOLATION_HELP)
    one_way: bool = setting(False, "Train under causal or right-to-left attention, as an ablation.")

    def __post_init__(self) -> None:
        check_fields(self)
        require(
            len(self.mix) == 3 and math.isclose(sum(self.mix), 1),
            f"The mask mix is {self.mix}; give three shares (masked, random, kept) that add up to 1.",
        )
        require(
            self.unit in ("ngram", "span") or not (self.lengths or self.length_weights),
            f"Unit lengths apply to ngram and span masking, not to {self.unit}; change the unit or leave them out.",
        )
        require(
            not self.length_weights
            or (len(self.length_weights) == len(self._lengths) and min(self.length_weights) > 0),
            f"Give a positive weight for each of the unit lengths {self._lengths}.",
        )
        require(self.sentence_task != "none" or self.short_pairs is None, "short_pairs needs a sentence task.")
        require(
            self.sentence_task == "none" or not self.isolate_documents,
            "isolate_documents packs whole documents, and no sentence pairs; set sentence_task to none.",
        )

    @property
    def _lengths(self) -> tuple[int, ...]:
        return self.lengths or tuple(range(1, 11 if self.unit == "span" else 4))

    def needs_boundaries(self) -> bool:
        return self.unit != "token" or self.sentence_task != "none"

    def adapt(self, model: ModelParts) -> ModelParts:
        self._check_attention(model.config)
        shifts = model.config.masks_from_previous if self.next_token is None else self.next_token
        return model.with_config(family="bert", masks_from_previous=shifts).add_special_tokens(mask="[MASK]")

    def _check_attention(self, config: Config) -> None:
        if config.attention == "bidirectional":
            require(not self.one_way, "one_way has no effect with bidirectional attention; leave it out.")
        else:
            require(
                self.one_way,
                f"Masked LM needs bidirectional attention, and this model's is {config.attention}. Make it an encoder "
                "with --attention bidirectional. In Python, give attention='bidirectional' to with_config or preset. "
                "To keep the attention mask on purpose, give --one-way.",
            )

    def check(self, layout: Layout, stream: Stream) -> None:
        self._check_attention(layout.config)
        layout.tokenizer.special("mask")
        require(
            self.next_token in (None, layout.config.masks_from_previous),
            f"next_token is {self.next_token}, but the model was trained the other way; leave it out. "
            "An objective that wraps Masked must call its `adapt` method.",
        )
        if self.isolate_documents:
            require_documents(stream)
        require(layout.seq_len >= 5, f"seq_len is {layout.seq_len}; masked LM needs at least 5.")
        require(
            self.sentence_task != "nsp" or stream.documents > 1,
            "Next-sentence prediction draws from another document, and this corpus has only one. "
            "Divide it with --documents paragraph or line, or choose --sentence-task sop or none.",
        )

    def stride(self, seq_len: int) -> int:
        return seq_len - (2 if self.sentence_task == "none" else 3)

    def rate_at(self, windows: Windows) -> float:
        """Override it for a masking rate that follows `windows.step` or `windows.progress`, and stays within `rate`."""
        return self.rate

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        batch, word_starts_BT = self._lay_out(windows, layout)
        tokens_BT, tokenizer = batch["tokens"], layout.tokenizer
        maskable_BT = ~tokenizer.is_control[tokens_BT] & (np.arange(layout.seq_len) < batch["lengths"][:, None])
        units_BT, candidates = self._units(tokens_BT, masking.number_units(word_starts_BT, maskable_BT), windows)

        # Rounding at random keeps the rate exact at every length. A unit may run a little over the budget.
        rate = self.rate_at(windows)
        require(
            0 < rate <= self.rate + 1e-9, f"rate_at gives {rate}; keep it above 0, and set rate to its highest value."
        )
        budget_B = np.maximum(
            1, (min(rate, self.rate) * maskable_BT.sum(axis=1) + windows.uniform("budget")).astype(int)
        )
        slack = 0 if self.unit == "token" else 4 * min(self._lengths)
        capacity = min(layout.seq_len, math.ceil(self.rate * self.stride(layout.seq_len)) + slack)
        chosen_BT = masking.choose(candidates, budget_B, capacity, windows)

        rows, columns = np.nonzero(chosen_BT)
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        draws = ranks
        if (self.replace_by or ("unit" if self.unit == "span" else "token")) == "unit":
            cells = rows * layout.seq_len + units_BT[rows, columns]
            draws = ranks[np.searchsorted(cells, cells)]  # the rank of the unit's first token
        fates = np.searchsorted(np.cumsum(self.mix[:2]), windows.uniform("mix", capacity)[rows, draws], "right")
        random = windows.uniform("replacement", capacity)[rows, ranks] * len(tokenizer.ordinary_ids)

        targets = tokens_BT[rows, columns]
        for name, values in {"chosen": columns, "targets": targets, "scored": 1, "hidden": fates == 0}.items():
            batch[name] = np.zeros((len(tokens_BT), capacity), np.int32)
            batch[name][rows, ranks] = values
        options = [tokenizer.special("mask"), tokenizer.ordinary_ids[random.astype(int)], targets]
        tokens_BT[rows, columns] = np.choose(fates, options)  # type: ignore[arg-type]
        return batch

    def _lay_out(self, windows: Windows, layout: Layout) -> tuple[Batch, np.ndarray]:
        """[CLS] text [SEP], or [CLS] a [SEP] b [SEP]; and where words start."""
        marks = layout.row("").arrays["tokens"].tolist() if layout.config.family == "bert" else []
        opening, closing = marks if len(marks) == 2 else map(layout.tokenizer.special, ("cls", "end"))
        if self.isolate_documents:
            packed, word_starts_BT = framed_documents(windows, layout.seq_len, opening, closing)
            segments = {"segments": np.zeros_like(packed["tokens"])} if layout.config.segments > 1 else {}
            return packed | segments, word_starts_BT
        index_T, budget, batch = np.arange(layout.seq_len), self.stride(layout.seq_len), {}
        if self.sentence_task == "none":
            ids_BT, flags_BT, first_B = windows.read(budget)
            lengths_B = first_B + 2
        else:
            short_share = 0.1 if self.short_pairs is None else self.short_pairs
            ids_BT, flags_BT, first_B, second_B, labels_B = draw_pairs(windows, budget, self.sentence_task, short_share)
            lengths_B = first_B + second_B + 3
            batch = {"labels": labels_B, "labelled": (second_B > 0).astype(np.int32)}
        real_BT, second_BT = index_T < lengths_B[:, None], index_T > first_B[:, None] + 1
        sources_BT = np.clip(index_T - 1 - second_BT, 0, budget - 1)
        tokens_BT = np.take_along_axis(ids_BT, sources_BT, axis=1) * real_BT
        tokens_BT[:, 0] = opening
        np.put_along_axis(tokens_BT, np.stack([first_B + 1, lengths_B - 1], 1), closing, axis=1)
        batch |= {"tokens": tokens_BT, "lengths": lengths_B.astype(np.int32)}
        if layout.config.segments > 1:
            batch["segments"] = (second_BT & real_BT).astype(np.int32)
        return batch, np.take_along_axis(flags_BT, sources_BT, axis=1) & WORD > 0

    def _units(
        self, tokens_BT: np.ndarray, words_BT: np.ndarray, windows: Windows
    ) -> tuple[np.ndarray, masking.Candidates]:
        if self.unit in ("ngram", "span"):
            lengths = np.array(self._lengths)
            weights = np.array(self.length_weights or (0.8**lengths if self.unit == "span" else 1 / lengths))
            return masking.runs_of_words(words_BT, self._lengths, weights, windows)
        units_BT = words_BT
        if self.unit == "token":
            units_BT = masking.number_units(words_BT >= 0, words_BT >= 0)
        elif callable(self.unit):
            own_BT = np.asarray(self.unit(tokens_BT.copy(), words_BT.copy()))
            require(own_BT.shape == tokens_BT.shape, "A masking rule must return a unit number for every token.")
            units_BT = masking.number_units(np.diff(own_BT, axis=1, prepend=-1) != 0, (own_BT >= 0) & (words_BT >= 0))
        return units_BT, masking.whole_units(units_BT, windows)

    def uncorrupted(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        tokens_BT, chosen_BT = batch["tokens"].copy(), np.zeros(batch["tokens"].shape, bool)
        rows, ranks = np.nonzero(batch["scored"])
        tokens_BT[rows, batch["chosen"][rows, ranks]] = batch["targets"][rows, ranks]
        chosen_BT[rows, batch["chosen"][rows, ranks]] = True
        return tokens_BT, chosen_BT

    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        inputs = batch["tokens"], batch["lengths"], batch.get("segments")
        states_BTD = network(*inputs, documents_BT=batch.get("documents"), positions_BT=batch.get("positions"))
        chosen_BPD = predicting_states(network.config, states_BTD, batch["chosen"])
        total, losses_BP = network.token_losses(chosen_BPD, batch["targets"], batch["scored"])
        terms = {
            "token_loss": Term(total, batch["scored"].sum()),
            "mask_loss": Term((losses_BP * batch["hidden"]).sum(), batch["hidden"].sum(), weight=0),  # at [MASK] only
        }
        if self.sentence_task != "none":
            logits_B2, labels_B = network.order(network.pool(states_BTD, batch["lengths"])), batch["labels"]
            losses_B, counted_B = (
                optax.softmax_cross_entropy_with_integer_labels(logits_B2, labels_B),
                batch["labelled"],
            )
            right_B = logits_B2.argmax(axis=-1) == labels_B
            terms["sentence_loss"] = Term((losses_B * counted_B).sum(), counted_B.sum())
            terms["sentence_accuracy"] = Term((right_B * counted_B).sum(), counted_B.sum(), weight=0)
        return terms


def predicting_states(config: Config, states_BTD: Array, masks_BP: Array) -> Array:
    """The states from which a model predicts the tokens at these positions."""
    if config.masks_from_previous:
        masks_BP = jnp.maximum(masks_BP - 1, 0)  # an unused slot holds position 0
    return jnp.take_along_axis(states_BTD, masks_BP[..., None], axis=1, mode="promise_in_bounds")
