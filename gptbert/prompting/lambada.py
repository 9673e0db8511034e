"""LAMBADA: the last word of a passage."""

import dataclasses
import math
from typing import Literal

from gptbert.data.io.files import read_lines
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.metrics.scores import of_sums
from gptbert.prompting.engine import BenchmarkRun, ScoredItems
from gptbert.prompting.shots import FewShot, Item
from gptbert.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lambada(FewShot):
    """LAMBADA: predicting the last word of a passage."""

    form: Literal["plain", "blank"] | None = setting(
        None, "The prompt format. With shots, the default is GPT-3's `____. ->`."
    )

    split = "test"

    def items(self, source: Source) -> list[Item]:
        require(source.label is None and len(source.text) < 2, "lambada reads one column, of passages; name no more.")
        if source.is_plain_text:  # the original release
            lines = (
                (path, n, line)
                for path in source.files()
                for n, line in enumerate(read_lines(path, source.encoding), 1)
            )
            passages = ((f"{path}, line {number},", line) for path, number, line in lines if line.strip())
        else:
            names = source.text or ("text", "passage")
            passages = ((each.where, each.text(each.column(*names))) for each in source.records(names, names[:1]))
        items = []
        for where, passage in source.take(passages):
            context, _, word = passage.rstrip().rpartition(" ")
            require(context.strip(), f"{where} has only one word; give a passage.")
            items.append(Item((context + " ____. ->" * (self.form == "blank"),), (" " + word,)))
        return items

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        if self.form is None:
            return dataclasses.replace(self, form="blank" if trial.shots else "plain").run(trial)
        posed, protocol = self.pose(trial, Item.pairs, trial.engine.room)
        found = trial.engine.score([each.encoded[0][:2] for each in posed])
        records = [
            {
                "prompt": each.prompts(trial.engine.tokenizer)[0],
                "gold": each.item.answers[0],
                "log_probability": word.total,
                "right": bool(word.likeliest.all()),
                "last_token_right": bool(word.likeliest[-1]),
                "shots": each.shots,
            }
            for each, word in zip(posed, found, strict=True)
        ]

        def metrics(count: float, words: float, tokens: float, total: float) -> dict[str, float]:
            return {
                "accuracy": words / count,
                "last_token_accuracy": tokens / count,
                "perplexity": math.exp(-total / count),
            }

        protocol = (
            f"{'fill-the-blank' if self.form == 'blank' else 'plain'} form; {protocol}; accuracy needs every token of "
            "the last word to be the likeliest, and last_token_accuracy only its last; perplexity is per last word"
        )
        counts = [(1, each["right"], each["last_token_right"], each["log_probability"]) for each in records]
        return ScoredItems(of_sums(counts, metrics, protocol), len(records), records)
