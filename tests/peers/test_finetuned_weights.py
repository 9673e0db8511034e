"""Without dropout, and with all the examples in each batch, a whole fine-tuning ends at transformers' weights."""

import itertools

import pytest
import tiny
import torch
import transformers
from peer_models import randomised

import gptbert as gb

STEPS, LR, WEIGHT_DECAY, CLIP = 12, 3e-3, 0.3, 0.5
TEXTS = ["the lazier dog", "a fox jumps over the dog", "dog", "over the little river we go"]
RECIPE = {"epochs": STEPS, "lr": LR, "weight_decay": WEIGHT_DECAY, "clip": CLIP, "optimizer": "adamw", "eps": 1e-5}
RECIPE |= {"batch_size": len(TEXTS), "schedule": "linear", "warmup": 0, "keep_head": True}
TAGS = ("B-X", "I-X", "O")
LABELS = {
    "classify": ["b", "a", "c", "a"],
    "regress": [0.5, 4.0, 2.5, 1.0],
    "tag": [[TAGS[len(word) % 3] for word in text.split()] for text in TEXTS],
}


def peer_and_batch(task, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer([text.split() for text in TEXTS], is_split_into_words=True, padding=True, return_tensors="pt")
    names = {"classify": "abc", "regress": ["score"], "tag": TAGS}[task]
    if task == "tag":
        labels = torch.full_like(batch["input_ids"], -100)
        for row, tags in enumerate(LABELS[task]):
            for word, tag in enumerate(tags):
                labels[row, batch.word_to_tokens(row, word).start] = names.index(tag)
    else:
        labels = torch.tensor([names.index(label) for label in LABELS[task]] if task == "classify" else LABELS[task])
    kind = transformers.BertForTokenClassification if task == "tag" else transformers.BertForSequenceClassification
    without_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    peer = kind.from_pretrained(folder, id2label=dict(enumerate(names)), **without_dropout)
    return randomised(peer), {**batch, "labels": labels}


def train_peer(parameters, loss):
    groups = [
        {"params": [each for each in parameters if each.ndim == axes], "weight_decay": decay}
        for axes, decay in [(2, WEIGHT_DECAY), (1, 0)]
    ]
    optimizer = torch.optim.AdamW(groups, LR, eps=1e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    for _ in range(STEPS):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def assert_same_weights(ours, theirs):
    for name, weight in theirs.state_dict().items():
        torch.testing.assert_close(
            ours.state_dict()[name], weight, rtol=0, atol=LR / 100, msg=lambda why, name=name: f"{name}: {why}"
        )


@pytest.mark.parametrize("task", LABELS)
def test_every_weight_moves_as_in_transformers(task, corpus, tmp_path):
    tiny.random_model("bert", gb.train_tokenizer(corpus, "wordpiece", 400), layers=2).export(tmp_path / "base")
    peer, batch = peer_and_batch(task, tmp_path / "base")
    peer.save_pretrained(tmp_path / "base")
    before = peer.classifier.weight.clone()

    train = list(zip([text.split() if task == "tag" else text for text in TEXTS], LABELS[task], strict=True))
    own = {"classify": gb.Classify, "regress": gb.Regress, "tag": gb.Tag}[task]()
    tuned = gb.finetune(gb.Finetune(model=tmp_path / "base", task=own, train=train, out=tmp_path / "run", **RECIPE))
    tuned.model.export(tmp_path / "tuned")
    train_peer(list(peer.parameters()), lambda: peer(**batch).loss)

    assert (peer.classifier.weight - before).abs().max() > 3 * LR
    assert_same_weights(type(peer).from_pretrained(tmp_path / "tuned"), peer)


def gpt1_peer(model, folder):
    """transformers has no class for GPT-1's head, so that is a plain linear layer."""
    model.export(folder, head=False)
    weights = model.params["head"]["linear"]
    head = torch.nn.Linear(*weights["kernel"].shape)
    head.load_state_dict(
        {"weight": torch.tensor(weights["kernel"].T.tolist()), "bias": torch.tensor(weights["bias"].tolist())}
    )
    return torch.nn.ModuleDict({"lm": transformers.OpenAIGPTLMHeadModel.from_pretrained(folder), "head": head})


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_gpt1_adds_half_the_language_models_loss_and_reads_a_similar_pair_in_both_orders(task, corpus, tmp_path):
    base = tiny.random_model("gpt", gb.train_tokenizer(corpus, "bpe", 400), norm_position="post", mlp_width=64)
    texts = [(text,) for text in TEXTS] if task == "classify" else list(zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
    train = [(*each, label) for each, label in zip(texts, LABELS[task], strict=True)]
    recipe = RECIPE | {"task": gb.Classify() if task == "classify" else gb.Regress(), "train": train}
    # One step adds the head and the three special tokens, so that both libraries start from the same weights.
    start = gb.finetune(
        gb.Finetune(model=base, out=tmp_path / "one", **recipe | {"epochs": 1, "keep_head": False})
    ).model
    tuned = gb.finetune(gb.Finetune(model=start, out=tmp_path / "run", **recipe)).model

    peer = gpt1_peer(start, tmp_path / "start")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "start")

    def loss():
        logits, lm_losses = [], []
        for each in texts:
            state = 0
            for order in itertools.permutations(each):
                text = f"[START]{'[DELIMITER]'.join(order)}[EXTRACT]"
                ids = torch.tensor([tokenizer(text, add_special_tokens=False)["input_ids"]])
                found = peer["lm"](ids, labels=ids, output_hidden_states=True)
                state = state + found.hidden_states[-1][0, -1]
                lm_losses.append(found.loss)
            logits.append(peer["head"](state))
        if task == "classify":
            labels = torch.tensor(["abc".index(label) for label in LABELS[task]])
            own = torch.nn.functional.cross_entropy(torch.stack(logits), labels)
        else:
            own = torch.nn.functional.mse_loss(torch.cat(logits), torch.tensor(LABELS[task]))
        return own + 0.5 * torch.stack(lm_losses).mean()

    before = peer["head"].weight.clone()
    train_peer(list(peer.parameters()), loss)
    assert (peer["head"].weight - before).abs().max() > 3 * LR
    assert_same_weights(gpt1_peer(tuned, tmp_path / "tuned"), peer)
