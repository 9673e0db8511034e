"""The stages of the main job, for one family. Each returns its errors by name, which `TOLERANCES` bounds."""

import contextlib
import dataclasses
import functools
import math
import random
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gptbert.devices import chips, hosts
from gptbert.devices.mesh import make_mesh
from gptbert.devices.sharding import by_rows
from gptbert.inference.decoder import Decoder
from gptbert.model import Model, load
from gptbert.nn.attention import Visibility
from gptbert.nn.config import Execution
from gptbert.nn.network import training_flops
from gptbert.nn.randomness import Randomness
from gptbert.nn.transformer import Attention, Context
from gptbert.presets import preset
from gptbert.recipes.datasets import dataset
from gptbert.recipes.finetuning import finetune
from gptbert.recipes.pretraining import pretrain
from gptbert.runs.logs import read_log
from gptbert.selftest import references
from gptbert.store.weights import on_host
from gptbert.tasks.parts import executed
from gptbert.text.training import bytes_tokenizer
from gptbert.train.execution import choose_execution
from gptbert.train.hooks import Hook
from gptbert.train.settings import Finetune, Pretrain
from gptbert.train.trainer import Trainer

# For bfloat16, which keeps three digits. Float32 is held to a twentieth of each.
TOLERANCES = {
    "output": 0.03,  # the error's norm, as a share of the reference's
    "gradient": 0.03,  # likewise
    "matrix gradient": 0.1,  # likewise, for the worst matrix
    "loss": 0.03,  # nats, at the worst step
    "gradient norm": 0.1,  # as a share, at the worst step
    "log-probability": 0.15,  # nats, at the worst token
    "probability": 0.03,
    "restored state": 0.0,
    "saved weights": 0.0,
}
_WORDS = (
    "the",
    "a",
    "lazy",
    "quick",
    "dog",
    "fox",
    "river",
    "garden",
    "walked",
    "jumps",
    "over",
    "to",
    "little",
    "and",
)
_TEXTS = ("the lazy dog walked", "a quick fox jumps over the little river", "and")
_STEPS, _STOP, _LENGTH, _LONG = 8, 4, 256, 1024
_SIZES = {"layers": 2, "width": 128, "heads": 2, "context": _LENGTH, "dropout": 0.1}
_TIMED = {"gpt": ("gpt2-small", 8, 1024), "bert": ("bert-base", 64, 128)}  # examples on a device, and their length

Errors = dict[str, float]


class Skipped(Exception):
    """The stage cannot run here."""


class _Stopped(Exception):
    pass


def made_up_text(documents: int, sentences: int) -> list[dict[str, str]]:
    draws = random.Random(0)

    def sentence() -> str:
        return " ".join(draws.choices(_WORDS, k=draws.randint(3, 9))).capitalize() + "."

    return [{"text": " ".join(sentence() for _ in range(sentences))} for _ in range(documents)]


@dataclasses.dataclass
class Stages:
    family: str
    options: dict[str, Any]  # precision, kernel and mesh
    folder: Path | None  # one that all the hosts share

    def settings(self, name: str, **changes: Any) -> Pretrain:
        shape = {"batch_size": max(8, jax.device_count()), "seq_len": _LENGTH, "steps": _STEPS, "lr": 1e-3}
        run = {"arch": preset(f"{self.family}-tiny", **_SIZES), "tokenizer": "bytes", "data": made_up_text(16, 100)}
        return Pretrain(**run | shape | self._usual(name) | {"holdout": 0} | changes)  # type: ignore[arg-type]

    def _usual(self, name: str) -> dict[str, Any]:
        return {"out": self.folder and self.folder / f"{self.family}-{name}", "log_every": 1, **self.options}

    @functools.cached_property
    def execution(self) -> Execution:
        settings: Any = self.settings("")
        return choose_execution(settings, settings.arch, _LENGTH)

    @functools.cached_property
    def _reference(self) -> tuple[list[Any], Model]:
        """Later stages start from its weights, so that they do not fail with the fast pretraining."""
        return _in_memory(self.settings(""), reference=True)

    @functools.cached_property
    def _fast_model(self) -> Model:
        return executed(self._reference[1], self.execution)

    def attention(self) -> Errors:
        """With a length that no kernel's tile divides: causal and then packed for GPT, padded for BERT."""
        config, execution, causal = self._reference[1].config, self.execution, self.family == "gpt"
        draws, rows, length = np.random.default_rng(0), max(4, jax.device_count()), 200
        x_BTD, upstream_BTD = draws.normal(size=(2, rows, length, config.width)).astype(np.float32)
        lengths_B = np.linspace(length, 3, rows).astype(np.int32)
        real_BT1 = (np.arange(length) < lengths_B[:, None])[..., None]
        params = on_host(self._reference[1].params["backbone"]["layer_0"]["attention"])

        def fast(params: Any, x_BTD: Any, documents_BT: Any) -> Any:
            visible = Visibility(config.attention, None, jnp.asarray(lengths_B), documents_BT)
            context = Context(jnp.arange(length)[None], visible, Randomness(), execution)
            with jax.default_matmul_precision(execution.matmul_precision):
                x_BTD = by_rows(x_BTD.astype(execution.dtype), execution.mesh)
                return Attention(config).apply({"params": params}, x_BTD, context)

        def exact(params: Any, x_BTD: Any, documents_BT: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return references.attention(params, x_BTD, config.heads, causal, lengths_B, documents_BT)

        def results(attend: Any, documents_BT: Any) -> list[np.ndarray]:
            def both(params: Any, x_BTD: Any, upstream_BTD: Any) -> list[Any]:
                output, pull_back = jax.vjp(
                    lambda x: attend(params, x, documents_BT).astype(jnp.float32) * real_BT1, x_BTD
                )
                return [output, *pull_back(upstream_BTD)]

            return on_host(jax.jit(both)(params, x_BTD, upstream_BTD))

        packed_BT = np.cumsum(draws.random((rows, length)) < 0.03, axis=1, dtype=np.int32)
        shares = [
            list(map(_relative_error, results(fast, each), results(exact, each)))
            for each in ([None, packed_BT] if causal else [None])
        ]
        return dict(zip(("output", "gradient"), np.max(shares, axis=0), strict=True))

    def pretrain(self) -> Errors:
        return _log_errors(self._trained(self.settings("pretrain"))[0], self._reference[0])

    def pretrain_with_attention_dropout(self) -> Errors:
        """The papers' presets take this path, for which there is no fused kernel."""
        settings = self.settings("attention-dropout", attention_dropout=0.1, kernel=None)
        return _log_errors(self._trained(settings)[0], _in_memory(settings, reference=True)[0])

    def pretrain_like_a_large_run(self) -> Errors:
        """Several kernel tiles, FSDP, gradient accumulation, scanned and recomputed layers, and chunked logits."""
        arch = preset(f"{self.family}-tiny", **_SIZES | {"context": _LONG})
        mesh = self.options["mesh"] or dict(make_mesh(None, math.inf, arch.width).shape)
        shape = {"batch_size": 2 * jax.device_count(), "seq_len": _LONG, "steps": 2, "microbatches": 2}
        return self._compared(self.settings("", arch=arch, mesh=mesh, scan=True, remat=True, logits_mib=0.25, **shape))

    def pretrain_with_a_modern_block(self) -> Errors:
        """RoPE, grouped heads, QK-norm, a local layer and packed documents, over several tiles of the kernel."""
        block = {"context": _LONG, "heads": 4, "kv_heads": 2, "qk_norm": True, "window": 65}
        arch, text = preset(f"{self.family}-modern-tiny", **_SIZES | block), made_up_text(400, 8)
        shape = {"batch_size": jax.device_count(), "seq_len": _LONG, "steps": 2}
        return self._compared(self.settings("", arch=arch, data=text, optimizer="adamw", **shape))

    def _compared(self, settings: Pretrain) -> Errors:
        """A fresh model's loss hardly depends on what it attends to, so the gradient of each matrix is compared too."""
        data = dataset(settings)

        def results(reference: bool) -> tuple[list[Any], list[np.ndarray]]:
            metrics, states = zip(*references.steps_in_memory(settings, data, reference), strict=True)
            averages = optax.tree.get(states[-1]["optimizer"], "mu")  # of the gradients: Adam's first moment
            return on_host(list(metrics)), [each for each in jax.tree.leaves(on_host(averages)) if each.ndim == 2]

        (log, matrices), (expected, exact) = results(reference=False), results(reference=True)
        return _log_errors(log, expected) | {"matrix gradient": np.max(list(map(_relative_error, matrices, exact)))}

    def resume(self) -> Errors:
        if not self.folder:
            raise Skipped("The hosts share no folder; give --out, a bucket or a disk that all of them mount.")
        settings, watcher = self.settings("resume", checkpoint_every=_STOP), _StopOnce()
        for _ in range(2):
            with contextlib.suppress(_Stopped):
                data: Any = dataset(settings)
                result = Trainer(settings, data.task, data, model=data.model, hooks=[watcher]).run()
        if result.resumed_from != _STOP:
            raise RuntimeError(f"The run went on from step {result.resumed_from}, and not from step {_STOP}.")
        return _log_errors(hosts.by_leader(read_log, result.out), self._reference[0]) | {
            "restored state": _largest_difference(*watcher.states),
            "saved weights": _largest_difference(load(result.out).params, result.model.params),
        }

    def finetune(self) -> Errors:
        texts = [each["text"] for each in made_up_text(4 * max(8, jax.device_count()), 2)]
        examples = [(text, "dog" if "dog" in text else "none") for text in texts]
        shape = {"batch_size": len(texts) // 4, "epochs": 2, "lr": 3e-4, "seq_len": 64, **self._usual("finetune")}
        settings = Finetune(model=self._reference[1], train=examples, dev=examples, **shape)
        log, model = self._trained(settings)
        found = [
            [each["probabilities"]["dog"] for each in computed.predict(texts)]
            for computed in (executed(model, self.execution), references.on_one_device(model))
        ]
        return _log_errors(log, _in_memory(settings, reference=True)[0]) | {"probability": _largest_difference(*found)}

    def generate(self) -> Errors:
        """Step by step through the KV cache, with prompts of unequal length; then through the sampler."""
        model, new = self._fast_model, self._fast_model.tokenizer.encode(" dog.")
        prompts = [tuple(model.tokenizer.encode(_TEXTS[row % 3])) for row in range(3 * jax.device_count())]
        decoder, found = Decoder(model, prompts, 0, 64, 64, {}), []
        for token in new:
            found.append(on_host(jax.nn.log_softmax(decoder.logits_BV))[:3])
            decoder.append(np.full(len(prompts), token, np.int32))
        whole = references.log_probabilities(model, [[*prompt, *new] for prompt in prompts[:3]])
        expected = [[whole[row, len(prompts[row]) - 1 + step] for row in range(3)] for step in range(len(new))]
        if model.generate(_TEXTS, 8, temperature=0) != model.generate(_TEXTS, 8, top_k=5, top_p=1e-6):
            raise RuntimeError("Sampling among only the likeliest token differs from greedy decoding.")
        return {"log-probability": _largest_difference(np.array(found), np.array(expected))}

    def fill_mask(self) -> Errors:
        model, tokenizer = self._fast_model, self._fast_model.tokenizer
        found = [masks[0][0]["probability"] for masks in model.fill_mask([f"[MASK]{text}" for text in _TEXTS])]
        opening, end = [tokenizer.special("cls"), tokenizer.special("mask")], tokenizer.special("end")
        whole = references.log_probabilities(model, [[*opening, *tokenizer.encode(text), end] for text in _TEXTS])
        return {"log-probability": _largest_difference(np.log(found), whole[:, 1].max(axis=-1))}

    def score(self) -> Errors:
        model, tokenizer, end = self._fast_model, self._fast_model.tokenizer, self._fast_model.tokenizer.special("end")
        found, expected = [each["log_probabilities"] for each in model.score(_TEXTS)], []
        texts = list(map(tokenizer.encode, _TEXTS))
        if self.family == "gpt":
            whole = references.log_probabilities(model, [[end, *ids] for ids in texts])
            expected = [whole[row, at, token] for row, ids in enumerate(texts) for at, token in enumerate(ids)]
        else:
            cls, mask = tokenizer.special("cls"), tokenizer.special("mask")
            hidden = [
                (at, token, [cls, *ids[:at], mask, *ids[at + 1 :], end])
                for ids in texts
                for at, token in enumerate(ids)
            ]
            whole = references.log_probabilities(model, [ids for _, _, ids in hidden])
            expected = [whole[row, at + 1, token] for row, (at, token, _) in enumerate(hidden)]
        return {"log-probability": _largest_difference(np.concatenate(found), np.array(expected))}

    def speed(self) -> Errors:
        """The papers' model without attention dropout, with the input pipeline and without logs or checkpoints."""
        (name, examples, length), on_cpu = _TIMED[self.family], jax.default_backend() == "cpu"
        examples, warm_up, timed = (1, 1, 1) if on_cpu else (examples, 3, 20)
        model = Model(preset(name, attention_dropout=0.0), {}, bytes_tokenizer())
        shape = {"batch_size": examples * jax.device_count(), "seq_len": length, "steps": warm_up + timed}
        settings = self.settings("", arch=None, tokenizer=None, model=model, **shape)
        data = dataset(settings)
        for step, (metrics, _) in enumerate(references.steps_in_memory(settings, data), 1):
            if step == warm_up:
                on_host(metrics)
                began = time.perf_counter()
        loss, seconds = float(on_host(metrics)["loss"]), (time.perf_counter() - began) / timed
        if not np.isfinite(loss):
            raise RuntimeError(f"The loss of {name} is {loss}.")
        peak = chips.published_flops(jax.devices()[0]) or chips.measured_flops(self.execution.dtype)
        flops = examples * training_flops(model.config, length, data.batch(0)["targets"].shape[1])
        return {"tokens_per_second": data.batch_size * length / seconds, "utilisation": flops / seconds / peak}

    def _trained(self, settings: Any) -> tuple[list[Any], Model]:
        if not self.folder:
            return _in_memory(settings)
        result = pretrain(settings) if isinstance(settings, Pretrain) else finetune(settings)
        return hosts.by_leader(read_log, result.out), result.model


@dataclasses.dataclass
class _StopOnce(Hook):
    """Keeps the state as it is saved and as it comes back."""

    states: list[Any] = dataclasses.field(default_factory=list)

    changes_results = False

    def start(self, trainer: Trainer) -> None:
        if trainer.progress.step:
            self.states.append(jax.tree.map(np.array, on_host(trainer.state)))

    def is_due(self, trainer: Trainer, step: int) -> bool:
        return step in (_STOP, _STOP + 1) and len(self.states) < 2

    def after_step(self, trainer: Trainer, entry: dict[str, Any]) -> None:
        if entry["step"] > _STOP:
            raise _Stopped
        self.states.append(jax.tree.map(np.array, on_host(trainer.state)))


def _in_memory(settings: Any, reference: bool = False) -> tuple[list[Any], Model]:
    data: Any = dataset(settings)
    steps = list(references.steps_in_memory(settings, data, reference))
    model = dataclasses.replace(data.model, params=data.model.params | on_host(steps[-1][1]["params"]))
    return on_host([metrics for metrics, _ in steps]), model if isinstance(settings, Finetune) else dataclasses.replace(
        model, task=None
    )


def _log_errors(log: list[Any], expected: list[Any]) -> Errors:
    losses, norms = (
        np.array([[each[name] for each in one] for one in (log, expected)], float) for name in ("loss", "gradient_norm")
    )
    return {"loss": _largest_difference(*losses), "gradient norm": _largest_difference(norms[0] / norms[1], 1)}


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _largest_difference(one: Any, other: Any) -> float:
    """NaN if either has one."""
    return float(
        np.max(jax.tree.leaves(jax.tree.map(lambda a, b: np.max(np.abs(a - b)), on_host(one), on_host(other))))
    )
