"""Does a model prefer the acceptable sentence of a minimal pair? BLiMP (Warstadt et al. 2020), and your own pairs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gptbert.data.datasets.sentence_pairs import MinimalPair, read_minimal_pairs
from gptbert.errors import require
from gptbert.inference.caching import Ids
from gptbert.metrics.scores import Scores, means
from gptbert.prompting.engine import Benchmark, BenchmarkRun, Engine, ScoredItems
from gptbert.settings import setting

_PARADIGMS_IN_BLIMP = 67
_SENTENCES_AT_ONCE = 16384  # pseudo-log-likelihood makes a row for each token


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinimalPairs(Benchmark):
    """The share of pairs whose acceptable sentence has the higher log-probability, averaged over the paradigms."""

    skip: int = setting(0, "Leave out the first N pairs of each paradigm; --limit also counts in each.", low=0)

    split = "train"
    needs_causal_attention = False

    def pairs(self, trial: BenchmarkRun) -> list[MinimalPair]:
        return read_minimal_pairs(trial.source, self.skip)

    def coverage(self, paradigms: int) -> str:
        return f"the mean of {paradigms} paradigms" * (paradigms > 1)

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        trial.refuse_shots("A minimal pair")
        pairs = self.pairs(trial)
        totals_N2, method = _log_probabilities(trial.engine, pairs)
        right_N, ties = totals_N2[:, 0] > totals_N2[:, 1], int(np.sum(totals_N2[:, 0] == totals_N2[:, 1]))
        records = [
            {name: value for name, value in pair._asdict().items() if value and name != "where"}
            | {"log_probabilities": totals.tolist(), "right": bool(right)}
            for pair, totals, right in zip(pairs, totals_N2, right_N, strict=True)
        ]
        groups = {"accuracy": records} | {
            f"accuracy/{name}": own for name, own in _grouped(records, "phenomenon").items() if name
        }
        found = {name: _mean_over_paradigms(own) for name, own in groups.items()}
        paradigms = {name: _mean_over_paradigms(own)[0] for name, own in _grouped(records, "paradigm").items()}
        limit = trial.source.limit
        part = f"pairs {self.skip + 1} to {self.skip + limit if limit else 'the last'} of each paradigm"
        protocol = [
            f"the acceptable sentence must have the higher {method}",
            self.coverage(len(paradigms)),
            part * bool(self.skip or limit),
            f"{ties:,} tie(s) count as wrong" * bool(ties),
        ]
        scores = Scores(
            {name: mean for name, (mean, _) in found.items()},
            "; ".join(filter(None, protocol)),
            {name: error for name, (_, error) in found.items()},
            {
                "paradigms": {name: mean for name, mean in paradigms.items() if name},
                "ties": ties,
                "baseline": dict.fromkeys(found, 0.5),
            },
        )
        return ScoredItems(scores, len(pairs), records)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blimp(MinimalPairs):
    """BLiMP's 67 paradigms, or some of them, with the accuracy for each of the paper's twelve phenomena."""

    def pairs(self, trial: BenchmarkRun) -> list[MinimalPair]:
        pairs = super().pairs(trial)
        require(pairs[0].paradigm, f"{pairs[0].where} has no UID, as BLiMP's files do; use the task minimal-pairs.")
        # The files give two paradigms a term of their own, and the paper counts them under argument structure.
        return [
            each._replace(phenomenon="argument_structure") if each.phenomenon == "s-selection" else each
            for each in pairs
        ]

    def coverage(self, paradigms: int) -> str:
        return f"the mean of {paradigms} paradigm(s), where BLiMP has {_PARADIGMS_IN_BLIMP}"


def _grouped(records: Sequence[dict[str, Any]], field: str) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for record in records:
        groups.setdefault(record.get(field, ""), []).append(record)
    return dict(sorted(groups.items()))


def _mean_over_paradigms(records: Sequence[dict[str, Any]]) -> tuple[float, float]:
    """With its standard error. The paradigms are fixed, and only their pairs are a sample."""
    each = means({name: [record["right"] for record in own] for name, own in _grouped(records, "paradigm").items()}, "")
    return float(np.mean(list(each.metrics.values()))), math.hypot(*each.standard_errors.values()) / len(each.metrics)


def _log_probabilities(engine: Engine, pairs: Sequence[MinimalPair]) -> tuple[np.ndarray, str]:
    """Sentences with the same tokens are scored once, so that they tie exactly."""
    opening, given = engine.opening, engine.given
    shortest, longest = given + 1 - len(opening), engine.room - len(opening)
    encoded = [tuple(ids.tolist()) for ids in engine.tokenizer.encode_batch([s for pair in pairs for s in pair[:2]])]
    for number, ids in enumerate(encoded):
        require(
            shortest <= len(ids) <= longest,
            f"{pairs[number // 2].where} has a sentence of {len(ids)} tokens; give {shortest} to {longest}, "
            "or raise seq_len.",
        )
    distinct = sorted(set(encoded))
    totals: dict[Ids, float] = {}
    for start in range(0, len(distinct), _SENTENCES_AT_ONCE):
        part = distinct[start : start + _SENTENCES_AT_ONCE]
        found = engine.score([((opening + ids)[:given], (opening + ids)[given:]) for ids in part])
        totals |= {ids: each.total for ids, each in zip(part, found, strict=True)}
    causal = f"log-probability after {engine.opening_name}" if opening else "log-probability, without its first token"
    return np.reshape([totals[ids] for ids in encoded], (-1, 2)), engine.measure if engine.is_encoder else causal
