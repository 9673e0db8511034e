"""Without dropout, and with all the examples in each batch, a whole fine-tuning ends at transformers' weights."""

import pytest
import tiny
import torch
import transformers
from peer_models import randomised

import gptbert as gb

STEPS, LR, WEIGHT_DECAY, CLIP = 12, 3e-3, 0.3, 0.5
TEXTS = ["the lazier dog", "a fox jumps over the dog", "dog", "over the little river we go"]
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


@pytest.mark.parametrize("task", LABELS)
def test_every_weight_moves_as_in_transformers(task, corpus, tmp_path):
    tiny.random_model("bert", gb.train_tokenizer(corpus, "wordpiece", 400), layers=2).export(tmp_path / "base")
    peer, batch = peer_and_batch(task, tmp_path / "base")
    peer.save_pretrained(tmp_path / "base")
    before = {name: weight.clone() for name, weight in peer.state_dict().items()}

    recipe = {"epochs": STEPS, "batch_size": len(TEXTS), "lr": LR, "weight_decay": WEIGHT_DECAY, "clip": CLIP}
    recipe |= {"optimizer": "adamw", "eps": 1e-5, "schedule": "linear", "warmup": 0, "keep_head": True}
    train = list(zip([text.split() if task == "tag" else text for text in TEXTS], LABELS[task], strict=True))
    own = {"classify": gb.Classify, "regress": gb.Regress, "tag": gb.Tag}[task]()
    tuned = gb.finetune(gb.Finetune(model=tmp_path / "base", task=own, train=train, out=tmp_path / "run", **recipe))
    tuned.model.export(tmp_path / "tuned")

    groups = [
        {"params": [each for each in peer.parameters() if each.ndim == axes], "weight_decay": decay}
        for axes, decay in [(2, WEIGHT_DECAY), (1, 0)]
    ]
    optimizer = torch.optim.AdamW(groups, LR, eps=1e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    for _ in range(STEPS):
        peer(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), CLIP)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    ours = type(peer).from_pretrained(tmp_path / "tuned").state_dict()
    assert (peer.classifier.weight - before["classifier.weight"]).abs().max() > 3 * LR
    for name, weight in peer.state_dict().items():
        torch.testing.assert_close(
            ours[name], weight, rtol=0, atol=LR / 100, msg=lambda why, name=name: f"{name}: {why}"
        )
