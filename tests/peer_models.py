"""transformers' models as oracles."""

import numpy as np
import torch
import transformers

from gptbert.hub.configs import read_config
from gptbert.hub.families import FAMILIES
from gptbert.hub.heads import PARTS, read_ending
from gptbert.hub.importing import read_params
from gptbert.hub.tensors import Naming
from gptbert.inference.predicting import Encoded, Predictor

TEXT = "The  naïve café-owner's 3 dogs\tbarked!\n\n北京是中国的首都。🙂 don't"


def randomised(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = torch.randn_like(parameter) * 0.3 + is_gain
    return model.eval()


def arrays(tensors):
    return {name: tensor.detach().numpy() for name, tensor in tensors}


def converted(peer, tensors):
    source = peer.config.to_dict() | {"architectures": [type(peer).__name__]}
    family, config = FAMILIES[source["model_type"]], read_config(source, "the peer")
    ending = read_ending(source, family, "the peer")
    renamed = {name.replace("lm_head", "embed_out") if family.by_head else name: each for name, each in tensors}
    naming = Naming(family, ending, config.heads)
    return read_params(arrays(renamed.items()), config, naming, PARTS[ending], None, "the peer")


def opened(folder):
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    peer, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return transformers.AutoTokenizer.from_pretrained(folder), peer


def head_logits(model, given):
    rows = Encoded.of(model, [model.task.example(given, "")], "inputs").rows
    logits = Predictor(model).outputs(model.task.logits, rows)[0]
    return logits[: rows[0].arrays["lengths"]] if model.task.per_token else logits.ravel()


def assert_close(found, expected):
    """To 1e-4 of their scale."""
    expected = expected.detach().numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
