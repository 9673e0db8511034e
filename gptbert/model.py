"""The public `Model`, and `load`."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gptbert import saved
from gptbert.console import note
from gptbert.data.datasets.examples import Example
from gptbert.devices.connecting import all_devices
from gptbert.devices.mesh import MeshShape, make_mesh
from gptbert.devices.process import prepare_compiling, release_free_memory
from gptbert.errors import require
from gptbert.hub.exporting import export_model
from gptbert.hub.importing import MODEL_FILES, import_model
from gptbert.inference import embedding, filling, generating, scoring
from gptbert.inference.caching import require_causal
from gptbert.inference.predicting import Encoded, Predictor, task_of
from gptbert.inference.runner import Runner
from gptbert.inference.sampling import Decoding
from gptbert.nn.config import Config, Execution, Precision
from gptbert.nn.network import count_parameters
from gptbert.runs.cell import saw_checkpoint
from gptbert.store.files import PathLike
from gptbert.store.released import at_revision, locate, source_of
from gptbert.tasks.base import Task
from gptbert.tasks.parts import (
    ModelParts,
    executed,
    require_fits,
    require_output_layer,
    with_backbone,
    with_vocabulary,
)
from gptbert.tasks.prompts import encode_pair, for_prompts


class Model(ModelParts):
    """A configuration, its parameters and its tokenizer; after fine-tuning, its task too.

    The methods take a list of texts and work in batches. No result depends on `batch_size` or on the other texts.
    Given a single string, `generate`, `score`, `fill_mask` and `predict` return its result alone, not in a list.
    If a text for `generate`, `score` or `fill_mask` spells a special token, `special_tokens` must say whether it
    means that token.
    """

    def __repr__(self) -> str:
        config, count = self.config, sum(leaf.size for leaf in jax.tree.leaves(self.params))
        weights = f"{count:,} parameters with heads" if count else "no weights yet"
        task = f", task {type(self.task).__name__}" if self.task else ""
        name = f"released {config.family.upper()}" if config.name == "released" else config.name
        return f"<Model {name}: {config.layers} layers, hidden size {config.width}, {weights}{task}>"

    @overload
    def generate(self, prompts: str, *args: Any, **options: Any) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompts: Sequence[str], *args: Any, **options: Any) -> list[str]: ...

    def generate(
        self,
        prompts: str | Sequence[str],
        max_new_tokens: int = 32,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        beams: int = 1,
        length_penalty: float | None = None,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        batch_size: int | None = None,
        on_text: generating.OnText | None = None,
        special_tokens: bool | None = None,
    ) -> str | list[str]:
        """Returns each prompt's continuation, up to an end token or a stop string.

        The default temperature is 1, and 0 is greedy decoding. For streaming, `on_text(number, piece)` is called with
        a prompt's number and each new piece of its text.
        """
        options: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "length_penalty": length_penalty, "stop": stop}
        decoding = Decoding(max_new_tokens=max_new_tokens, temperature=temperature, beams=beams, seed=seed, **options)
        require_causal(self, "Generating")
        tokenizer = for_prompts(self.tokenizer, _texts(prompts), special_tokens)
        ids = [encode_pair(tokenizer, prompt).context for prompt in _texts(prompts)]
        return _as_given(prompts, generating.generate(Runner(self, batch_size), ids, decoding, on_text))

    @overload
    def score(self, texts: str, *args: Any, **options: Any) -> dict[str, Any]: ...  # type: ignore[overload-overlap]

    @overload
    def score(self, texts: Sequence[str], *args: Any, **options: Any) -> list[dict[str, Any]]: ...

    def score(
        self,
        texts: str | Sequence[str],
        contexts: Sequence[str] | str = "",
        *,
        batch_size: int | None = None,
        special_tokens: bool | None = None,
    ) -> dict[str, Any] | list[dict[str, Any]]:
        """Returns each text's `log_probability` in nats given its context, with `tokens` and `log_probabilities`.

        A bidirectional model gives the pseudo-log-likelihood. A space between context and text may be on either side.
        """
        given, texts, two_way = texts, _texts(texts), self.config.attention == "bidirectional"
        contexts = [contexts] * len(texts) if isinstance(contexts, str) else _texts(contexts)
        require(
            len(contexts) == len(texts), f"There are {len(texts)} texts and {len(contexts)} contexts; give one each."
        )
        tokenizer = for_prompts(self.tokenizer, [*contexts, *texts], special_tokens)
        requests = [encode_pair(tokenizer, *pair, opened=not two_way)[:2] for pair in zip(contexts, texts, strict=True)]
        require(all(ids for _, ids in requests), "A text to score has no tokens; leave it out.")
        if not two_way:
            require_causal(self, "Scoring")
            require_fits(self, max(len(context + ids) - 1 for context, ids in requests))
        found = (filling.pseudo_likelihoods if two_way else scoring.score)(Runner(self, batch_size), requests)
        scores = [
            {
                "log_probability": each.total,
                "tokens": self.tokenizer.tokens(ids),
                "log_probabilities": each.log_probabilities.tolist(),
                "greedy": bool(each.likeliest.all()),
            }
            for each, (_, ids) in zip(found, requests, strict=True)
        ]
        return _as_given(given, scores)

    def fill_mask(
        self,
        texts: str | Sequence[str],
        top_k: int = 5,
        *,
        batch_size: int | None = None,
        special_tokens: bool | None = None,
    ) -> list[Any]:
        """Returns the most likely tokens, their ids and their probabilities, for each text and each `[MASK]` in it."""
        return _as_given(texts, filling.fill_mask(Runner(self, batch_size), _texts(texts), top_k, special_tokens))

    def embed(
        self,
        texts: str | Sequence[str | Sequence[str]],
        layers: int | Sequence[int] = -1,
        pooling: embedding.Pooling | None = None,
        *,
        attention: bool = False,
        truncate: bool = False,
        batch_size: int | None = None,
    ) -> embedding.Embeddings:
        """Returns the hidden states of `layers`, concatenated, for each text or pair. Layer 0 is the embeddings.

        The default `pooling` is the one that the model declares, or else the mean. A single string counts as a list
        of one text. A text that is longer than the context is refused, unless `truncate` cuts it.
        """
        features = embedding.Features(layers=layers, pooling=pooling, attention=attention, truncate=truncate)  # type: ignore[arg-type]
        listed = [[each] if isinstance(each, str) else _texts(each) for each in _listed(texts)]
        examples = [Example(tuple(each), None, f"Text {number}") for number, each in enumerate(listed, 1)]
        return embedding.embed(Runner(self, batch_size), examples, features)

    def predict(self, inputs: str | Sequence[Any], *, batch_size: int | None = None) -> Any:
        """Returns the fine-tuned task's prediction for each input. Give a text pair as a tuple inside the list."""
        examples = [task_of(self).example(given, f"Input {number}") for number, given in enumerate(_listed(inputs), 1)]
        return _as_given(inputs, Encoded.of(self, examples, "inputs").predict(Predictor(self, batch_size)))

    def logits(self, ids: Sequence[Sequence[int]] | np.ndarray) -> jax.Array:
        """Returns logits of shape [sequences, positions, vocabulary], for token sequences of equal length."""
        ids_BT = self.tokenizer.checked(np.asarray(ids))
        require(ids_BT.ndim == 2, "Give ids as a list of sequences of equal length.")
        require_output_layer(self)
        return self.network().run(self.params, lambda network: network.logits(network(ids_BT)))[
            ..., : len(self.tokenizer)
        ]

    def on(self, mesh: MeshShape | None = None, precision: Precision | None = None) -> Self:
        """Returns a copy on another device mesh or in another precision. An omitted argument stays as it is."""
        require(precision in (None, "float32", "bfloat16"), f"precision is {precision!r}; give float32 or bfloat16.")
        chosen = (mesh is None and self.execution.mesh) or _mesh_for(self.config, mesh)
        return executed(self, Execution(dtype=jnp.dtype(precision or self.execution.dtype), mesh=chosen))

    def add_tokens(self, tokens: str | Sequence[str], seed: int = 0) -> Self:
        """Returns a copy with `tokens` added to the vocabulary and the embeddings resized. Train it to learn them."""
        return with_vocabulary(self, self.tokenizer.with_tokens(tokens), seed)

    def with_block(self, block: type | None, seed: int = 0, **options: Any) -> Self:
        """Returns a copy with the same weights and another block, built with `options`. New parameters are listed."""
        return with_backbone(self, dataclasses.replace(self.config, block=block, block_options=options), seed)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Saves the model and its tokenizer in gptbert's own format, which can hold any model.

        A folder that holds another model is refused, unless `overwrite` is true.
        """
        if not overwrite:
            saved.require_replaceable(self, folder)
        saved.save(self, folder)

    def export(
        self, folder: PathLike, *, head: bool = True, dtype: str | None = None, run: PathLike | None = None
    ) -> None:
        """Saves the model in the Hugging Face format. The default `dtype` is float32, or that of released weights.

        `run` is the folder of the run that trained it, from which the model card takes the recipe, data and scores.
        """
        export_model(self, folder, head, dtype, None if run is None else saved.run_that_trained(self, run))
        if run is None and (self.task or self.config.name != "released"):
            note("The model card has no recipe, data or scores. For those, export to a new folder with run=result.out.")


def _mesh_for(config: Config, shape: MeshShape | None) -> Mesh:
    return make_mesh(shape, 4 * count_parameters(config), config.width)


def _listed(inputs: Any) -> list[Any]:
    if isinstance(inputs, str):
        return [inputs]
    require(len(inputs), "Give a text, or a list of one or more texts.")
    return list(inputs)


def _as_given(inputs: Any, results: list[Any]) -> Any:
    return results[0] if isinstance(inputs, str) else results


def _texts(inputs: Any) -> list[str]:
    texts = _listed(inputs)
    require(all(isinstance(text, str) for text in texts), "Give a list of texts, and nothing else among them.")
    return texts


def load(
    name: PathLike,
    *,
    revision: str | None = None,
    step: int | None = None,
    block: type | None = None,
    backbone: type | None = None,
    task: Task | None = None,
    config: type[Config] | Config | None = None,
    allow_changed_code: bool = False,
    ignore: Collection[str] = (),
    mesh: MeshShape | None = None,
    precision: Precision | None = None,
) -> Model:
    """Opens a run, a saved model, a folder in the Hugging Face layout or a hub name.

    `revision` is a branch, tag or commit on the hub, which the name can also carry, as NAME@REVISION.
    `step` loads a run's checkpoint instead of its final model. Code of your own that the model was trained with
    is never imported: pass it as `block`, `backbone`, `task` or, for a subclass of `Config` with methods, `config`.
    Without its `task` a model opens with no head. Code that was edited since is refused unless `allow_changed_code`.
    `ignore` names options in a config.json, or layers, that gptbert does not know and that you know to be harmless.
    The model is computed on all the devices, in float32, unless `mesh` and `precision` say otherwise.
    """
    all_devices()  # joins the other hosts before anything starts JAX
    prepare_compiling()
    name = at_revision(name, revision)
    path = locate(name, MODEL_FILES)
    is_run = (path / "run.json").exists()
    require(step is None or is_run, f"{name} is not a run, so it has no steps; leave step out.")
    if step is not None:
        saw_checkpoint(path)
    if is_run or (path / saved.DESCRIPTION).exists():
        own = {"block": block, "backbone": backbone, "task": task, "config": config}
        folder = path / "model" if is_run else path
        parts = saved.read_saved(folder, step, own, allow_changed_code, lambda found: _mesh_for(found, mesh))
    else:
        require(
            not (block or backbone or task or config),
            f"{name} holds no code of yours; leave block, backbone, task and config out.",
        )
        parts = dataclasses.replace(import_model(path, name, ignore), source=source_of(name, path))
        saved.require_fitting_weights(parts, str(name))
    model = Model(**vars(parts)).on(mesh, precision)
    del parts
    release_free_memory()
    return model


def as_model(given: "PathLike | Model", mesh: MeshShape | None = None, precision: Precision | None = None) -> Model:
    if not isinstance(given, Model):
        return load(given, mesh=mesh, precision=precision)
    return given.on(mesh, precision) if mesh or precision else given
