"""Pretraining steps. Both sides start from the same weights and read the same batches of the novels.

ModernBERT reads documents of mixed length. We pack them; the peer groups them by length, and pads.
Ours runs through `gptbert.Trainer`, input pipeline and logging included. The peer finds its batches on the device.
Before any timing, both must give the first batch the same loss and the same norm of its gradient, without dropout.
"""

import dataclasses
import itertools
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.models import MODERNBERT, SMOLLM
from benchmarks.sides import Inputs, Row, Turns, in_new_process


class Family(NamedTuple):
    title: str
    name: str  # on the hub, for its vocabulary
    peer: str  # the class in transformers
    options: dict[str, Any]  # of its configuration, where they are not the defaults


_SMOLLM = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SMOLLM |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "use_cache": False}
FAMILIES = {
    "gpt": Family("GPT-2 124M", "openai-community/gpt2", "GPT2LMHeadModel", {"use_cache": False}),
    "bert": Family("BERT-base", "google-bert/bert-base-uncased", "BertForPreTraining", {}),
    "modernbert": Family("ModernBERT-base", MODERNBERT, "ModernBertForMaskedLM", {"sparse_prediction": True}),
    "smollm": Family("SmolLM2-135M", SMOLLM, "LlamaForCausalLM", _SMOLLM),
}
_RATES = {
    "gpt": (["resid_pdrop", "embd_pdrop"], "attn_pdrop"),
    "bert": (["hidden_dropout_prob"], "attention_probs_dropout_prob"),
}
_GROUPED = 50  # batches whose documents the peer sorts together, as its own sampler does


@dataclasses.dataclass(frozen=True)
class Work:
    family: str
    batch_size: int
    seq_len: int
    dropout: float
    attention_dropout: float
    steps: int  # in a turn

    @property
    def is_packed(self) -> bool:
        return self.family == "modernbert"

    def place(self, step: int) -> int:
        """0 at the end of a turn. Later turns begin with a step that is not timed, 1, to wake a side that has idled."""
        return (step - self.steps) % (self.steps + 1) if step >= self.steps else -1


def row(
    family: str,
    rows: int,
    length: int,
    target: float | None,
    dropout: float = 0,
    attention_dropout: float = 0,
    gpu: bool = False,
) -> Row:
    work = Work(family, rows, length, dropout, attention_dropout, 20 if gpu else 3 if family == "modernbert" else 1)
    forms = ["compiled"] if gpu else ["eager", "compiled"]  # the eager form does not fit on the GPU beside the others
    rates = f"dropout {dropout:g} (attention {attention_dropout:g})" if dropout else "no dropout"
    return Row(
        work=f"{FAMILIES[family].title} pretraining, {rows} × {length:,}, {rates}",
        target=target,
        sides={"ours": partial(ours, work), **{form: partial(peer, work, form) for form in forms}},
        agree=lambda one, other, exact: np.allclose(one, other, rtol=[1e-5, 1e-3] if exact else [1e-3, 2e-2]),
        prepare=partial(prepare, work),
        turns=1 if family in ("modernbert", "smollm") and not gpu else 3,
    )


def _peer_class(work: Work) -> Any:
    import transformers

    return getattr(transformers, FAMILIES[work.family].peer)


def _settings(work: Work, inputs: Inputs, **more: Any) -> Any:
    import gptbert as gb
    from gptbert.selftest.stages import made_up_text

    shape: dict[str, Any] = {"batch_size": work.batch_size, "seq_len": work.seq_len, "steps": 10**4}
    novels = sorted((inputs.data / "english_novels").glob("*.txt"))[:6]
    texts = [each.read_text("utf-8") for each in novels] or [each["text"] for each in made_up_text(6, 5000)]
    if work.is_packed:  # from 32 tokens to a whole sequence, evenly in the logarithm
        whole, letters = " ".join(texts), 4 if novels else 1
        ends = np.cumsum(32 * letters * (work.seq_len / 32) ** np.random.default_rng(0).random(10**4), dtype=int)
        texts = [whole[start:end] for start, end in itertools.pairwise(ends) if end < len(whole)]
    data = [{"text": text} for text in texts]
    return gb.Pretrain(data=data, holdout=0, optimizer="adamw", precision=inputs.precision, **shape, **more)


def _has_data(inputs: Inputs) -> bool:
    return (inputs.data / "english_novels").exists()


def prepare(work: Work, inputs: Inputs) -> None:
    import torch
    import transformers

    import gptbert as gb
    from gptbert.hub.vocabularies import tokenizer_files

    torch.manual_seed(0)
    family, folder, options = FAMILIES[work.family], inputs.scratch / "model", {}
    if rates := _RATES.get(work.family):
        options = dict.fromkeys(rates[0], work.dropout) | {rates[1]: work.attention_dropout}
    options |= {"num_hidden_layers": inputs.layers} if inputs.layers else {}
    _peer_class(work)(_peer_class(work).config_class(**family.options | options)).save_pretrained(folder)
    if _has_data(inputs):
        transformers.AutoTokenizer.from_pretrained(inputs.model(family.name)).save_pretrained(folder)
    else:  # the tables keep their size, so the work is the same
        like = gb.preset("bert-base" if "bert" in work.family else "gpt2-small")
        for name, content in tokenizer_files(gb.load_tokenizer("bytes"), like, work.seq_len, False, False).items():
            (folder / name).write_bytes(content)
    data = gb.dataset(_settings(work, inputs, model=folder))
    for step in range(_GROUPED if work.is_packed else work.steps):
        np.savez(inputs.scratch / f"{step}.npz", **data.batch(step))


def _batches(count: int, inputs: Inputs) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(inputs.scratch / f"{step}.npz")) for step in range(count)]


def _our_first_batch(work: Work, inputs: Inputs) -> list[float]:
    import jax
    import optax

    import gptbert as gb
    from gptbert.train.execution import choose_execution

    model = gb.load(inputs.scratch / "model")
    network = model.network(choose_execution(_settings(work, inputs, model=model), model.config, work.seq_len))
    task = gb.Masked(sentence_task="none" if work.is_packed else "nsp") if "bert" in work.family else gb.Causal()

    @jax.jit
    def check(params: Any, batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(lambda at: network.loss(at, task, batch)[0])(params)
        return loss, optax.tree.norm(gradients)

    return list(map(float, check(model.params, _batches(1, inputs)[0])))


def ours(work: Work, inputs: Inputs, turns: Turns) -> None:
    import gptbert as gb
    from gptbert.nn.network import training_flops
    from gptbert.train.start import release_loaded_weights

    first, batches = in_new_process(_our_first_batch, work, inputs), _batches(work.steps, inputs)
    tokens = sum(int(batch["lengths"].sum()) for batch in batches)  # without padding; every turn has about as many
    settings = _settings(work, inputs, model=inputs.scratch / "model", out=inputs.scratch / "run")
    data = gb.dataset(settings := dataclasses.replace(settings, checkpoint_every=0, validate_every=0))
    assert data.model and data.task
    flops = training_flops(data.model.config, work.seq_len, batches[0]["targets"].shape[1]) / work.seq_len

    class EndTurn(gb.Hook):
        changes_results = False

        def is_due(self, trainer: Any, step: int) -> bool:
            return work.place(step) in (0, 1)

        def after_step(self, trainer: Any, entry: Any) -> None:
            turns.begin() if work.place(entry["step"]) else turns.end(tokens, first, flops=flops)

    hooks = [*release_loaded_weights(settings, data.model), EndTurn()]
    turns.begin()
    gb.Trainer(settings, data.task, data, model=data.model, hooks=hooks).run()


def _for_peer(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    real = np.arange(batch["tokens"].shape[1]) < batch["lengths"][:, None]
    if "chosen" not in batch:
        labels = np.where(real, batch["targets"], -100)
        return {"input_ids": batch["tokens"], "labels": labels, "shift_labels": labels}
    labels, (rows, ranks) = np.full_like(batch["tokens"], -100), np.nonzero(batch["scored"])
    labels[rows, batch["chosen"][rows, ranks]] = batch["targets"][rows, ranks]
    arrays = {"input_ids": batch["tokens"], "labels": labels, "attention_mask": real}
    if "segments" in batch:
        order = np.where(batch["labelled"], batch["labels"], -100)
        arrays |= {"token_type_ids": batch["segments"], "next_sentence_label": order}
    return arrays


def _documents(batches: list[dict[str, np.ndarray]]) -> list[dict[str, np.ndarray]]:
    return [
        {name: array[row, (numbers == number) & arrays["attention_mask"][row]] for name, array in arrays.items()}
        for batch, arrays in zip(batches, map(_for_peer, batches), strict=True)
        for row, numbers in enumerate(batch["documents"])
        for number in np.unique(numbers[: batch["lengths"][row]])
    ]


def _padded(documents: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    length = max(len(each["labels"]) for each in documents)
    fill = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return {
        name: np.stack([np.pad(each[name], (0, length - len(each[name])), constant_values=value) for each in documents])
        for name, value in fill.items()
    }


def _grouped(work: Work, inputs: Inputs) -> list[dict[str, np.ndarray]]:
    """Batches of as many tokens as ours. A turn takes them evenly from the longest documents to the shortest."""
    left, groups = sorted(_documents(_batches(_GROUPED, inputs)), key=lambda each: -len(each["labels"])), []
    while left:
        count = work.batch_size * work.seq_len // len(left[0]["labels"])
        groups.append(left[:count])
        del left[:count]
    return [_padded(groups[int((step + 0.5) * len(groups) / work.steps)]) for step in range(work.steps)]


def peer(work: Work, form: str, inputs: Inputs, turns: Turns) -> None:
    import torch

    device, batches = "cuda" if inputs.gpu else "cpu", list(map(_for_peer, _batches(work.steps, inputs)))
    checked = _padded(_documents(_batches(1, inputs))) if work.is_packed else batches[0]
    batches = _grouped(work, inputs) if work.is_packed else batches
    tokens = sum(int(each.get("attention_mask", each["labels"] >= 0).sum()) for each in batches)
    model = _peer_class(work).from_pretrained(inputs.scratch / "model", attn_implementation="sdpa").to(device)
    checked_tensors, *tensors = (
        {name: torch.tensor(array, dtype=torch.long, device=device) for name, array in batch.items()}
        for batch in (checked, *batches)
    )

    def loss_of(batch: dict[str, Any]) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=inputs.precision == "bfloat16"):
            return model(**batch).loss

    (loss := loss_of(checked_tensors)).backward()
    first = [loss.item(), sum(each.grad.double().square().sum().item() for each in model.parameters()) ** 0.5]
    model.zero_grad()
    if inputs.gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    forward = torch.compile(loss_of, dynamic=work.is_packed) if form == "compiled" else loss_of
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    turns.begin()
    for step, batch in enumerate(itertools.cycle(tensors), 1):
        (loss := forward(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if work.place(step) in (0, 1):
            loss.item()
            turns.begin() if work.place(step) else turns.end(tokens, first)
