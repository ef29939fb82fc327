"""Models with the shapes of published ones and random weights, which take as long to run, and need no download."""

import string
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from benchmarks.traffic import WORDS

_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}


class Shape(NamedTuple):
    """The fields have the names that transformers gives them."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int = 30_522
    initializer_range: float = 0.02


MINILM = Shape(384, 6, 12, 1_536)  # the default embedder and the default student
BERT_24 = Shape(1_024, 24, 16, 4_096)
SMOLLM = Shape(576, 30, 9, 1_536, 49_152)  # the default local LLM


def embedder(shape, folder):
    return _save(transformers.BertModel, transformers.BertConfig(**shape._asdict()), folder)


def student(shape, folder):
    config = transformers.BertConfig(**shape._asdict(), num_labels=1)
    return _save(transformers.BertForSequenceClassification, config, folder)


def llm(shape, folder):
    shared_heads = shape.num_attention_heads // 3
    config = transformers.LlamaConfig(**shape._asdict(), num_key_value_heads=shared_heads, tie_word_embeddings=True)
    return _save(transformers.LlamaForCausalLM, config, folder)


def _save(kind, config, folder):
    """Returns the name to load it by."""
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return str(folder)


def _tokenizer():
    """A tokenizer of BERT's kind. It has a token for each of the benchmarks' words, and spells out any other."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = dict.fromkeys([*_SPECIAL.values(), *characters, *(f"##{one}" for one in characters), *WORDS])
    vocabulary = {token: number for number, token in enumerate(tokens)}
    core = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"]))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=512, model_input_names=inputs, **_SPECIAL
    )
