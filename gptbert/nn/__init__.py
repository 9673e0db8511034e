"""Flax modules. These names are the pieces from which a user's own block, backbone or task is built."""

from gptbert.nn.context import Context
from gptbert.nn.heads import Head
from gptbert.nn.layers import dense, norm
from gptbert.nn.network import Network
from gptbert.nn.randomness import Randomness
from gptbert.nn.transformer import MLP, Attention, Block, Transformer

__all__ = ["MLP", "Attention", "Block", "Context", "Head", "Network", "Randomness", "Transformer", "dense", "norm"]
