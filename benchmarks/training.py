"""Pretraining steps. Both sides start from the same weights and read the same batches of the novels.

Ours runs through `gptbert.Trainer`, input pipeline and logging included. The peer finds its batches on the device.
Before any timing, both must give the first batch the same loss and the same norm of its gradient, without dropout.
"""

import dataclasses
import itertools
from functools import partial
from typing import Any

import numpy as np

from benchmarks.sides import Inputs, Row, Turns, in_new_process


@dataclasses.dataclass(frozen=True)
class Work:
    family: str
    batch_size: int
    seq_len: int
    dropout: float
    attention_dropout: float
    steps: int  # in a turn


def row(
    family: str,
    rows: int,
    length: int,
    dropout: float,
    attention_dropout: float,
    target: float | None,
    gpu: bool = False,
) -> Row:
    work = Work(family, rows, length, dropout, attention_dropout, 20 if gpu else 1)
    forms = ["compiled"] if gpu else ["eager", "compiled"]  # the eager form does not fit on the GPU beside the others
    name = "GPT-2 124M" if family == "gpt" else "BERT-base"
    return Row(
        work=f"{name}, {rows} × {length}, dropout {dropout:g} (attention {attention_dropout:g})",
        target=target,
        sides={"ours": partial(ours, work), **{form: partial(peer, work, form) for form in forms}},
        agree=lambda one, other, exact: np.allclose(one, other, rtol=[1e-5, 1e-3] if exact else [1e-3, 2e-2]),
        prepare=partial(prepare, work),
    )


def _peer_class(work: Work) -> Any:
    import transformers

    return transformers.GPT2LMHeadModel if work.family == "gpt" else transformers.BertForPreTraining


def _settings(work: Work, inputs: Inputs, **more: Any) -> Any:
    import gptbert as gb
    from gptbert.selftest.stages import made_up_text

    shape: dict[str, Any] = {"batch_size": work.batch_size, "seq_len": work.seq_len, "steps": 10**4}
    text = inputs.data / "english_novels" if _has_data(inputs) else made_up_text(6, 5000)
    return gb.Pretrain(data=text, limit=6, holdout=0, optimizer="adamw", precision=inputs.precision, **shape, **more)


def _has_data(inputs: Inputs) -> bool:
    return (inputs.data / "english_novels").exists()


def prepare(work: Work, inputs: Inputs) -> None:
    import torch
    import transformers

    import gptbert as gb
    from gptbert.hub.vocabularies import tokenizer_files

    torch.manual_seed(0)
    if work.family == "gpt":
        vocabulary, arch = inputs.model("openai-community/gpt2"), "gpt2-small"
        rates = {"resid_pdrop": work.dropout, "embd_pdrop": work.dropout, "attn_pdrop": work.attention_dropout}
        config = transformers.GPT2Config(**rates, n_layer=inputs.layers, use_cache=False)
    else:
        vocabulary, arch = inputs.model("google-bert/bert-base-uncased"), "bert-base"
        rates = {"hidden_dropout_prob": work.dropout, "attention_probs_dropout_prob": work.attention_dropout}
        config = transformers.BertConfig(**rates, num_hidden_layers=inputs.layers)
    _peer_class(work)(config).save_pretrained(inputs.scratch / "model")
    if _has_data(inputs):
        transformers.AutoTokenizer.from_pretrained(vocabulary).save_pretrained(inputs.scratch / "model")
    else:  # the tables keep their size, so the work is the same
        for name, content in tokenizer_files(gb.load_tokenizer("bytes"), gb.preset(arch), work.seq_len).items():
            (inputs.scratch / "model" / name).write_bytes(content)
    data = gb.dataset(_settings(work, inputs, arch=arch, tokenizer=inputs.scratch / "model"))
    for step in range(work.steps):
        np.savez(inputs.scratch / f"{step}.npz", **data.batch(step))


def _batches(work: Work, inputs: Inputs) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(inputs.scratch / f"{step}.npz")) for step in range(work.steps)]


def _tokens(batches: list[dict[str, np.ndarray]]) -> int:
    """A step's time does not depend on its padding, so every turn of each side counts the real tokens of these."""
    return sum(int(batch["lengths"].sum()) for batch in batches)


def _our_first_batch(work: Work, inputs: Inputs) -> list[float]:
    import jax
    import optax

    import gptbert as gb
    from gptbert.train.execution import choose_execution

    model = gb.load(inputs.scratch / "model")
    network = model.network(choose_execution(_settings(work, inputs, model=model), model.config, work.seq_len))
    task = gb.Causal() if work.family == "gpt" else gb.Masked()

    @jax.jit
    def check(params: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(lambda at: network.loss(at, task, batch)[0])(params)
        return loss, optax.tree.norm(gradients)

    return list(map(float, check(model.params, _batches(work, inputs)[0])))


def ours(work: Work, inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb
    from gptbert.nn.network import training_flops
    from gptbert.train.start import release_loaded_weights

    first, batches = in_new_process(_our_first_batch, work, inputs), _batches(work, inputs)
    settings = _settings(work, inputs, model=inputs.scratch / "model", out=inputs.scratch / "run")
    data = gb.dataset(settings := dataclasses.replace(settings, checkpoint_every=0, validate_every=0))
    assert data.model and data.task
    flops = training_flops(data.model.config, work.seq_len, batches[0]["targets"].shape[1]) / work.seq_len

    class EndTurn(gb.Hook):
        changes_results = False

        def is_due(self, trainer: Any, step: int) -> bool:
            return step % work.steps == 0

        def after_step(self, trainer: Any, entry: Any) -> None:
            turns.end(_tokens(batches), first, flops=flops)

    hooks = [*release_loaded_weights(settings, data.model), EndTurn()]
    turns.begin()
    gb.Trainer(settings, data.task, data, model=data.model, hooks=hooks).run()


def _for_peer(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    real = np.arange(batch["tokens"].shape[1]) < batch["lengths"][:, None]
    if "chosen" in batch:
        labels, (rows, ranks) = np.full_like(batch["tokens"], -100), np.nonzero(batch["scored"])
        labels[rows, batch["chosen"][rows, ranks]] = batch["targets"][rows, ranks]
        order = np.where(batch["labelled"], batch["labels"], -100)
        arrays = {"attention_mask": real, "token_type_ids": batch["segments"], "next_sentence_label": order}
    else:
        labels = np.where(real, batch["targets"], -100)
        arrays = {"shift_labels": labels}
    return arrays | {"input_ids": batch["tokens"], "labels": labels}


def peer(work: Work, form: str, inputs: Inputs, turns: Turns) -> None:
    import torch

    device, batches = "cuda" if inputs.gpu else "cpu", _batches(work, inputs)
    model = _peer_class(work).from_pretrained(inputs.scratch / "model", attn_implementation="sdpa").to(device)
    tensors = [
        {name: torch.tensor(array, dtype=torch.long, device=device) for name, array in _for_peer(batch).items()}
        for batch in batches
    ]

    def loss_of(batch: dict[str, Any]) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=inputs.precision == "bfloat16"):
            return model(**batch).loss

    (loss := loss_of(tensors[0])).backward()
    first = [loss.item(), sum(each.grad.double().square().sum().item() for each in model.parameters()) ** 0.5]
    model.zero_grad()
    if inputs.gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    forward = torch.compile(loss_of) if form == "compiled" else loss_of
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    turns.begin()
    for step, batch in enumerate(itertools.cycle(tensors), 1):
        (loss := forward(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if step % work.steps == 0:
            loss.item()
            turns.end(_tokens(batches), first)
