"""transformers' models as oracles."""

import numpy as np
import torch

from gptbert.hub.configs import read_config
from gptbert.hub.heads import PARTS, read_ending
from gptbert.hub.importing import read_params
from gptbert.hub.tensors import Naming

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
    ending = read_ending(source, "the peer")
    naming = Naming(source["model_type"], ending)
    return read_params(arrays(tensors), read_config(source, "the peer"), naming, PARTS[ending], None, "the peer")


def assert_close(found, expected):
    """To 1e-4 of their scale."""
    expected = expected.detach().numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
