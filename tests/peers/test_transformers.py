"""Our maths against transformers' classes, on random weights with unequal sizes."""

import jax
import numpy as np
import pytest
import torch
import transformers
from peer_models import arrays, converted, randomised

import gptbert as gb
from gptbert.store.weights import flatten, unflatten
from gptbert.train.step import weighted_loss

TOKENS = np.random.default_rng(0).integers(0, 50, (3, 11))
GPT = {"vocab_size": 50, "n_positions": 20, "n_embd": 24, "n_layer": 3, "n_head": 4}


def imported(peer):
    config, params = converted(peer, peer.state_dict().items())
    return gb.nn.Network(config), params


def assert_same_loss_and_gradients(peer, peer_loss, task, batch):
    network, params = imported(peer)
    peer_loss.backward()
    loss, found = jax.jit(jax.value_and_grad(lambda p: weighted_loss(network.run(p, task.loss, batch))))(params)
    expected = flatten(converted(peer, ((name, p.grad) for name, p in peer.named_parameters()))[1])
    assert float(loss) == pytest.approx(peer_loss.item(), rel=1e-5) and expected.keys() == flatten(found).keys()
    for name, gradient in flatten(found).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(**GPT)),
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT, n_inner=40)),
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT, tie_word_embeddings=False)),
    ],
    ids=["gpt1", "gpt2", "gpt2-untied"],
)
def test_gpt_logits_and_gradients(make):
    peer = randomised(make())
    (network, params), output = imported(peer), peer(torch.tensor(TOKENS), labels=torch.tensor(TOKENS))
    logits = network.run(params, lambda network: network.logits(network(TOKENS)))
    np.testing.assert_allclose(logits, output.logits.detach(), atol=3e-5)
    batch = {"tokens": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "lengths": np.full(3, 10)}
    assert_same_loss_and_gradients(peer, output.loss, gb.Causal(), batch)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new"])
def test_bert_logits_and_gradients(activation):
    sizes = {
        "vocab_size": 50,
        "hidden_size": 24,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 40,
    }
    # Without a padding id, transformers gives row 0 of the embeddings a gradient, as the original does.
    peer = randomised(
        transformers.BertForPreTraining(transformers.BertConfig(**sizes, hidden_act=activation, pad_token_id=None))
    )
    lengths, chosen, scored = (
        np.array([11, 7, 4]),
        np.array([[1, 9], [2, 5], [3, 0]]),
        np.array([[1, 1], [1, 1], [1, 0]]),
    )
    real, segments, targets = np.arange(11) < lengths[:, None], np.tile(np.arange(11) > 2, (3, 1)) * 1, chosen + 20
    labels = np.full((3, 11), -100)
    np.put_along_axis(labels, chosen, np.where(scored, targets, -100), axis=1)
    inputs = {
        "input_ids": TOKENS,
        "attention_mask": real,
        "token_type_ids": segments,
        "labels": labels,
        "next_sentence_label": [0, 1, 1],
    }
    output = peer(**{name: torch.tensor(array) for name, array in inputs.items()})
    network, params = imported(peer)
    logits = network.run(params, lambda network: network.logits(network(TOKENS, lengths, segments)))
    np.testing.assert_allclose(logits[real], output.prediction_logits.detach()[real], atol=3e-5)
    batch = {"tokens": TOKENS, "lengths": lengths, "segments": segments, "chosen": chosen, "targets": targets}
    batch |= {"scored": scored, "hidden": scored, "labels": np.array([0, 1, 1]), "labelled": np.ones(3)}
    assert_same_loss_and_gradients(peer, output.loss, gb.Masked(), batch)


def by_hand(config, layer, top):
    """Parameters for a configuration that transformers has no importable twin of."""
    flat = dict(top)
    for index in range(config.layers):
        flat |= {f"backbone/layer_{index}/{name}": tensor for name, tensor in layer(index).items()}

    params = unflatten(arrays(flat.items()))
    return gb.nn.Network(config).run(params, lambda network: network.logits(network(TOKENS)))


def test_banded_attention_alternates_as_in_gpt_neo():
    options = {"vocab_size": 50, "max_position_embeddings": 20, "hidden_size": 24, "num_layers": 4, "num_heads": 4}
    peer = randomised(
        transformers.GPTNeoForCausalLM(
            transformers.GPTNeoConfig(**options, attention_types=[[["global", "local"], 2]], window_size=3)
        )
    )
    body = peer.transformer

    def layer(index):
        block, flat = body.h[index], {}
        inner = block.attn.attention
        modules = {"attention/output": inner.out_proj, "mlp/up": block.mlp.c_fc, "mlp/down": block.mlp.c_proj}
        for name, module in modules.items():
            flat |= {f"{name}/kernel": module.weight.T, f"{name}/bias": module.bias}
        # GPT-Neo does not scale its scores, and has no biases here.
        for name, weight in {
            "query": inner.q_proj.weight * 6**0.5,
            "key": inner.k_proj.weight,
            "value": inner.v_proj.weight,
        }.items():
            flat |= {f"attention/{name}/kernel": weight.T, f"attention/{name}/bias": torch.zeros(24)}
        for name, norm in {"attention_norm": block.ln_1, "mlp_norm": block.ln_2}.items():
            flat |= {f"{name}/scale": norm.weight, f"{name}/bias": norm.bias}
        return flat

    top = {"tokens/embedding": body.wte.weight, "backbone/positions/embedding": body.wpe.weight}
    top |= {"backbone/final_norm/scale": body.ln_f.weight, "backbone/final_norm/bias": body.ln_f.bias}
    config = gb.preset("gpt3-small", vocab_size=50, context=20, width=24, layers=4, heads=4, window=3)
    np.testing.assert_allclose(by_hand(config, layer, top), peer(torch.tensor(TOKENS)).logits.detach(), atol=1e-4)
