"""The model card: a README.md with the Hub's YAML header, the recipe, the data and the scores."""

import json
import re
from collections.abc import Iterable
from typing import Any

from gptbert.hub.file_names import FileNames, file_name_if_path
from gptbert.hub.run_records import RunRecord, Scores, phases_of, sources_in
from gptbert.tasks.parts import ModelParts

_PIPELINES = {
    "LMHeadModel": "text-generation",
    "ForCausalLM": "text-generation",
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMultipleChoice": "multiple-choice",
}
_DATA = {"data": "Training", "train": "Training", "validation": "Validation", "dev": "Validation"}
# Each setting, under the usual term. The first are as the run resolved them, the others as they were given.
_RESOLVED = {
    "optimizer": "Optimizer",
    "lr": "Peak learning rate",
    "schedule": "Learning rate schedule",
    "warmup": "Warm-up, in steps or as a fraction",
    "final_lr_ratio": "Final learning rate, as a fraction of the peak",
    "decay_steps": "Last step of the decay",
    "cooldown": "Length of the decay, in steps or as a fraction",
    "cooldown_shape": "Shape of the decay",
    "lr_multipliers": "Learning rate multipliers",
    "weight_decay": "Weight decay",
    "weight_decays": "Weight decay by parameter",
    "betas": "Adam's betas",
    "eps": "Adam's epsilon",
    "clip": "Gradient clipping norm",
    "batch_size": "Global batch size",
    "seq_len": "Maximum sequence length",
    "epochs": "Epochs",
    "steps": "Planned steps",
    "by_length": "Batches grouped by length",
    "freeze": "Frozen parameters",
    "freeze_layers": "Frozen layers",
    "freeze_backbone": "Frozen backbone",
    "transfer_layers": "Layers taken from the base model",
    "keep_head": "Head taken from the base model",
    "keep_best": "Best checkpoint chosen by",
    "patience": "Early stopping patience",
    "hooks": "Hooks",
    "seed": "Seed",
}
_LENGTH_OR_SCORING = re.compile(r"(data\.)?(steps|epochs|validat.*|dev\b.*|scores.*)")
_GIVEN = {
    "weights": "Weights of the sources",
    "limit": "Examples or documents used from each source",
    "sample": "Examples sampled",
    "ramp_from": "First batch size",
    "word_vectors": "Word vectors",
}


def model_card(model: ModelParts, architecture: str, dtype: str, run: RunRecord | None) -> bytes:
    """It holds no date, so that exporting the same model again gives the same file."""
    pipeline = next((tag for end, tag in _PIPELINES.items() if architecture.endswith(end)), "feature-extraction")
    card, config = _Card(run), model.config
    phases = phases_of(run) if run else []
    base = phases[0].hub_model[0] if phases and phases[0].hub_model else None
    lost_head = "head" not in model.params and bool(model.missing_task or (model.task and model.task.head(config)))
    scores = run.scores if run and not lost_head else []
    facts = {
        "Layers": config.layers,
        "Hidden size": config.width,
        "Attention heads": config.heads,
        "Vocabulary size": config.vocab_size,
        "Maximum positions": config.context,
        "Type of the weights": dtype,
    }
    shown = card.rows(facts.items())
    if "head" in model.params and (labels := getattr(model.task, "labels", None)):
        shown.append(["Labels, in order", _code(labels)])  # a label such as /person/artist is no path
    parts = [
        f"---\n{card.header(architecture, pipeline, base, scores)}\n---",
        f"# {architecture}",
        f"This model was exported by gptbert. Load it with `{architecture}.from_pretrained` and "
        "`AutoTokenizer.from_pretrained` from transformers, or with `gptbert.load`.",
        _table(["Property", "Value"], shown),
    ]
    if run is None:
        parts.append("No training run was given to the export, so this card has no recipe, data or scores.")
    else:
        parts += ["## Training", f"{_Card(phases[0]).origin(phases[0])} These are the weights of step {run.step:,}."]
        for phase in phases:
            if parent := phase.configuration["parent"]:
                parts.append(f"### Steps {parent['step'] + 1:,} to {phase.step:,}")
            elif phase is not run:
                parts.append(f"### Steps 1 to {phase.step:,}")
            parts += _Card(phase).phase(phase)
        parts.append("## Scores")
        if lost_head:
            parts.append("The run's scores are not shown, because the task's head was left out of this export.")
        elif not scores:
            parts.append(f"The run has no final scores for the weights of step {run.step:,}.")
        elif dtype != "float32":
            parts.append(f"These scores were measured before the weights were rounded to {dtype}.")
        parts += [part for each in scores for part in card.scores(each)]
    return ("\n\n".join(parts) + "\n").encode(errors="backslashreplace")


class _Card:
    """All text from a user passes through `public`, and in Markdown through `code`."""

    def __init__(self, run: RunRecord | None) -> None:
        self.settings = run.settings if run else {}
        self.base = str(self.settings.get("model") or "")
        given = [self.settings.get(name) for name in (*_DATA, "test", "word_vectors")]
        names = [name for each in given if isinstance(each, dict) for name in each]  # a set may be named by its path
        protocols = [each.protocol for each in run.scores] if run else []
        self._names = FileNames([*sources_in(given), *names, self.base], protocols)

    def public(self, value: Any) -> Any:
        """With file names in place of paths, and on one line."""
        if isinstance(value, dict):  # as pairs, since two files may have one name
            return [self.public(list(pair)) for pair in value.items()] if self._has_paths(value) else value
        if isinstance(value, list):
            return list(map(self.public, value))
        return _printable(self._names.only(value)) if isinstance(value, str) else value

    def _has_paths(self, value: dict[str, Any]) -> bool:
        return any(self.public(each) != each for pair in value.items() for each in pair)

    def code(self, value: Any) -> str:
        return _code(self.public(value))

    def rows(self, rows: Iterable[tuple[str, Any]]) -> list[list[str]]:
        return [[name, self.code(value)] for name, value in rows if value is not False and value not in (None, [], ())]

    def header(self, name: str, pipeline: str, base: str | None, scores: list[Scores]) -> str:
        from huggingface_hub import EvalResult, ModelCardData

        results = [
            EvalResult(
                task_type=pipeline,
                dataset_type="custom",
                dataset_name=f"{each.split} data",
                dataset_split=each.split,
                metric_type=self.public(metric),
                metric_value=value,
                metric_args={"protocol": self.public(each.protocol)},
            )
            for each in scores
            for metric, value in each.metrics.items()
            if value is not None
        ]
        return ModelCardData(
            library_name="transformers",
            pipeline_tag=pipeline,
            tags=["gptbert"],
            base_model=base,
            model_name=name if results else None,
            eval_results=results or None,
        ).to_yaml()

    def origin(self, run: RunRecord) -> str:
        if parent := run.configuration["parent"]:
            return (
                f"Training went on from step {parent['step']:,} of another run. The export could not identify "
                "that run, so **this card lacks the recipe and the data of the earlier steps.**"
            )
        if run.began_at_random:
            return "Training started from random weights."
        is_named = self.base and not re.match(r"\w+\(|<", self.base)  # not a Model's repr
        start = self.code(self.base) if is_named else "a model that was given in Python"
        start = _code("@".join(run.hub_model)) if run.hub_model else start
        return f"Training started from {start}. This card does not describe that model's own training or data."

    def phase(self, run: RunRecord) -> list[str]:
        """A run records its last settings, which do not describe weights from before a change."""
        later = [each for each in run.attempts if each.get("changes") and each["from_step"] >= run.step]
        changed = dict.fromkeys(change.split(": ")[0] for each in later for change in each["changes"])
        if not all(map(_LENGTH_OR_SCORING.fullmatch, changed)):
            names = ", ".join(map(self.code, changed))
            return [f"The run later changed {names}, so **its record does not describe these steps.**"]
        return [*self.recipe(run), *self.data(run)]

    def recipe(self, run: RunRecord) -> list[str]:
        resolved, last = run.configuration, run.attempts[-1]
        used = {name: term for name, term in _RESOLVED.items() if name not in _unused(resolved)}
        rows = [(f"{term} (`{name}`)", _without_hashes(resolved.get(name))) for name, term in used.items()]
        rows += [(f"{term} (`{name}`)", self.settings.get(name)) for name, term in _GIVEN.items()]
        rows += [
            ("Steps of batch size ramp-up (`ramp_steps`)", self.settings.get("ramp_steps") or None),
            ("Dropout (`dropout`)", resolved["arch"].get("dropout")),
            ("Attention dropout (`attention_dropout`)", resolved["arch"].get("attention_dropout")),
            ("Task or objective", _without_hashes(resolved.get("task"))),
            ("Precision", last.get("compute")),
            ("Devices", last.get("devices")),
            ("Versions", {name: last.get("versions", {}).get(name) for name in ("gptbert", "jax", "flax", "optax")}),
        ]
        changes = [
            f"From step {each['from_step']:,} on, the run had another value of {self.code(change.split(': ')[0])}."
            for each in run.attempts
            for change in each.get("changes", ())
        ]
        return [
            _table(["Setting", "Value"], self.rows(rows)),
            *changes,
            *["The table shows the last settings."] * bool(changes),
        ]

    def data(self, run: RunRecord) -> list[str]:
        resolved, rows = run.configuration, []
        for name, split in _DATA.items():
            sources, parts = list(sources_in(self.settings.get(name))), resolved.get(name) or []
            parts = [each for each in (parts if isinstance(parts, list) else [parts]) if isinstance(each, dict)]
            if sources or parts:
                unit, key = ("tokens", "tokens") if name in ("data", "validation") else ("sequences", "rows")
                size = sum(each.get(key, 0) for each in parts)
                unnamed = "Held out from the training data" if name == "validation" else "Not recorded"
                fingerprints = ", ".join(self.code(each.get("fingerprint")) for each in parts)
                rows.append([split, ", ".join(map(self.code, sources)) or unnamed, f"{size:,} {unit}", fingerprints])
        if not rows:
            return ["The run did not record the names of its data."]
        return [_table(["Data", "Source", "Size of the set", "Fingerprint"], rows)]

    def scores(self, scores: Scores) -> list[str]:
        rows = [
            [self.code(name), _number(value), _number(scores.standard_errors.get(name), "")]
            for name, value in scores.metrics.items()
        ]
        columns = 3 if any(error for *_, error in rows) else 2
        return [
            f"### {scores.split.capitalize()}",
            _table(["Metric", "Score", "Standard error"][:columns], [row[:columns] for row in rows]),
            f"Protocol: {self.code(scores.protocol)}",
        ]


def _unused(resolved: dict[str, Any]) -> set[str]:
    """A run records the default of every hyperparameter, even if a user's schedule or optimizer replaces it."""
    schedule, optimizer = resolved.get("schedule"), resolved.get("optimizer")
    unused = set() if schedule in ("linear", "cosine", "wsd") else {"final_lr_ratio"}
    if resolved.get("keep") != "best" and not resolved.get("patience"):
        unused.add("keep_best")
    if not resolved.get("hooks"):
        unused.add("hooks")
    if not isinstance(optimizer, str):
        unused |= {"weight_decay", "betas", "eps"}
    if schedule != "wsd":
        unused |= {"cooldown", "cooldown_shape"}
    if isinstance(optimizer, dict) and optimizer.get("has_own_rate"):  # a finished Optax transformation
        unused |= {"schedule", "lr", "warmup", "final_lr_ratio"}
    return unused if isinstance(schedule, str) else unused | {"lr", "warmup"}


def _code(value: Any) -> str:
    """Markdown and HTML have no effect in a code span, whose fence is longer than any run of backticks in it."""
    text = _printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"{fence}{text}{fence}"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    """A `|` ends a cell even inside a code span, unless it is escaped."""
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _number(value: float | None, missing: str = "not defined") -> str:
    return missing if value is None else f"{value:.4f}"


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def _without_hashes(value: Any) -> Any:
    """A recorded object with its plain fields."""
    if not isinstance(value, dict):
        return _field(value) if isinstance(value, list) else value
    shown = [
        f"{name}={_field(each)!r}"
        for name, each in value.items()
        if name not in ("code", "source", "state", "labels") and each not in (None, [])
    ]
    return f"{value.get('code', '')}({', '.join(shown)})"


def _field(value: Any) -> Any:
    """Code is shown by its name alone, since its state may hold anything."""
    if isinstance(value, dict):
        return value.get("name" if "source_hash" in value else "code", "custom")
    if isinstance(value, list):
        return list(map(_field, value))
    return file_name_if_path(value) if isinstance(value, str) else value
