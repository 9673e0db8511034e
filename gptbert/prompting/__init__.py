"""Benchmarks that prompt a language model and change no weight. Give one to `Evaluate` as its task."""

from gptbert.prompting.custom import Prompt
from gptbert.prompting.generation import OpenQa, Summarization
from gptbert.prompting.lambada import Lambada
from gptbert.prompting.minimal_pairs import Blimp, MinimalPairs
from gptbert.prompting.perplexity import Perplexity, Ptb, WikiText
from gptbert.prompting.ranking import Arc, Cola, Piqa, Race, Siqa, Sst2, StoryCloze, Winograd
from gptbert.prompting.translation import Translation
from gptbert.settings import document_fields

__all__ = [
    "Arc", "Blimp", "Cola", "Lambada", "MinimalPairs", "OpenQa", "Perplexity", "Piqa", "Prompt", "Ptb", "Race", "Siqa",
    "Sst2", "StoryCloze", "Summarization", "Translation", "WikiText", "Winograd",
]  # fmt: skip

# Under their names on the command line.
BENCHMARKS: dict[str, type] = {
    "lambada": Lambada,
    "perplexity": Perplexity,
    "wikitext": WikiText,
    "ptb": Ptb,
    "piqa": Piqa,
    "arc": Arc,
    "siqa": Siqa,
    "winograd": Winograd,
    "storycloze": StoryCloze,
    "race": Race,
    "sst2": Sst2,
    "cola": Cola,
    "blimp": Blimp,
    "minimal-pairs": MinimalPairs,
    "translation": Translation,
    "summarization": Summarization,
    "open-qa": OpenQa,
    "prompt": Prompt,
}

for _benchmark in BENCHMARKS.values():
    document_fields(_benchmark)
