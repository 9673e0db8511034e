"""Translation by prompting."""

import dataclasses

from gptbert.data.datasets.parallel import language_name, translation_columns, translation_records
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.metrics.generated import sentences_of
from gptbert.prompting.engine import BenchmarkRun, ScoredItems
from gptbert.prompting.generation import FORM_HELP, Form, Writing, answers_in
from gptbert.prompting.shots import Item
from gptbert.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Translation(Writing):
    """Prompted translation, scored by BLEU."""

    form: Form = setting("gpt2", FORM_HELP)
    languages: tuple[str, ...] = setting(
        (), "The source and target languages, such as fr en; by default the order of the two files."
    )

    longest, separator, split = 100, "\n", "test"

    def run(self, trial: BenchmarkRun) -> ScoredItems:
        """The direction is settled by the test data, and then holds for the examples too."""
        first = translation_records(trial.source)[0]
        names = list(map(language_name, translation_columns(trial.source, first, self.languages)))
        if all(names):
            given = [language_name(each) for each in self.languages]
            require(
                given in ([], names), f"languages is {self.languages}, but the columns are {names[0]} and {names[1]}."
            )
        languages = (
            tuple(map(str, names)) if all(names) else tuple(language_name(each) or each for each in self.languages)
        )
        require(len(languages) in (0, 2), "languages must name two: from, and to.")
        require(self.form == "gpt2" or languages, "An instruction names both languages; give them with --languages.")
        return Writing.run(dataclasses.replace(self, languages=languages), trial)

    @property
    def _instruction(self) -> str:
        return "translate {} to {}: ".format(*self.languages) if self.form == "instruction" else ""

    def items(self, source: Source) -> list[Item]:
        records = translation_records(source)
        origin, goal = translation_columns(source, records[0], self.languages)
        texts = [self._instruction + each.text(origin).strip() for each in records]
        return [
            Item((f"{text} =",), answers_in(each, (goal,)), cut=len(text))
            for text, each in zip(texts, records, strict=True)
        ]

    def rules(self) -> tuple[str, str]:
        direction = "{} to {}, ".format(*self.languages) if self.languages else ""
        return "bleu", f"{direction}'{self._instruction}source = target'" + ", first sentence" * (self.form == "gpt2")

    def trimmed(self, text: str) -> str:
        text = text.partition(" = ")[0]
        return "".join(sentences_of(text)[:1]) if self.form == "gpt2" else text.strip()
