"""Steps from each format of model.json to the next."""

from collections.abc import Callable

from gptbert.migration.fields import without_fingerprints
from gptbert.store.records import Json


def _with_origin(stored: Json) -> Json:
    """Format 1 chose default hyperparameters by the model's name."""
    return stored | {"config": {"origin": stored["config"]["name"]} | stored["config"]}


def _with_recipe(stored: Json) -> Json:
    """Up to format 3 a model named the preset that it began as. It takes that preset's recipe."""
    from gptbert.presets import PRESETS, RELEASED  # the lowest packages read files too, and presets build on them

    config = without_fingerprints(stored["config"])
    origin = config.pop("origin")
    recipe = RELEASED if origin == "released" else PRESETS[origin].recipe if origin in PRESETS else None
    usual = {"columns": {"text": [], "label": None}, "sentence_files": []}
    added = {"recipe": recipe and recipe.to_json(), "output": None, "corpus_positions": {}}
    users = {name: without_fingerprints(stored.get(name)) for name in ("task", "config_class")}
    return usual | stored | added | users | {"config": config}


STEPS: dict[int, Callable[[Json], Json]] = {1: _with_origin, 3: _with_recipe}
