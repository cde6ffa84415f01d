"""The built-in model: a two-layer Llama with random weights, and a tokenizer of words over bytes."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from mage_fast.base.seeds import derive_seed
from mage_fast.settings.defaults import MAX_CONTEXT_TOKENS

TINY = "tiny"
TINY_MARK = "mage_fast_tiny"  # in the config, so that a saved tiny keeps tiny's defaults
WIDTH = 64
_END = "<|end|>"
_MAX_WORDS = 4096


def tiny_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """One token for each word of `texts`. Any other word is spelt in bytes, so no text is lost."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words: Counter[str] = Counter()
    for text, times in Counter(texts).items():
        for word, _ in splitter.pre_tokenize_str(text) + splitter.pre_tokenize_str(f" {text}"):
            words[word] += times
    pieces = sorted({*pre_tokenizers.ByteLevel.alphabet(), *dict(words.most_common(_MAX_WORDS))})
    # With no merges and `ignore_merges`, BPE takes a word whole if it knows it, and else byte by byte.
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END)


def stored_tokenizer(file: Path) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_file(str(file)), eos_token=_END)


def tiny_model(tokenizer: PreTrainedTokenizerFast, seed: int, max_context: int) -> LlamaForCausalLM:
    config = LlamaConfig.from_dict(
        {
            "vocab_size": len(tokenizer),
            "hidden_size": WIDTH,
            "intermediate_size": 4 * WIDTH,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "max_position_embeddings": max(max_context, MAX_CONTEXT_TOKENS),
            "initializer_range": 0.08,  # the usual 0.02 is made for widths in the thousands
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
            TINY_MARK: True,
        },
        attn_implementation="eager",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, TINY))
        return LlamaForCausalLM(config)
