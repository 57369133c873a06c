"""The Transformer of Algernon's tutorial (https://zhuanlan.zhihu.com/p/360343417), written out by hand.

Read in this order: attention, masks, encoder, decoder, positions, transformer, dataset, training, inference.
Then translator, cache and decoding build the model for a real corpus from the same blocks, and fused speeds it up.
"""

from .attention import MultiheadAttention
from .cache import Cache
from .dataset import Dataset
from .decoder import TransformerDecoder, TransformerDecoderLayer
from .decoding import greedy_decode
from .dictionary import Dictionary, transform_words_to_tensor
from .encoder import TransformerEncoder, TransformerEncoderLayer
from .inference import infer_with_transformer, translate
from .maps import attention_maps
from .masks import MASKINGS, get_padding_mask, get_upper_triangular, masks_for
from .positions import PositionalEncoding
from .sentences import cn_dict, en_dict, sentence_pair_demo
from .training import demo_model, train_demo
from .transformer import Transformer
from .translator import Translator, translation_loss

__all__ = [
    "MASKINGS",
    "Cache",
    "Dataset",
    "Dictionary",
    "MultiheadAttention",
    "PositionalEncoding",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Translator",
    "attention_maps",
    "cn_dict",
    "demo_model",
    "en_dict",
    "get_padding_mask",
    "get_upper_triangular",
    "greedy_decode",
    "infer_with_transformer",
    "masks_for",
    "sentence_pair_demo",
    "train_demo",
    "transform_words_to_tensor",
    "translate",
    "translation_loss",
]
