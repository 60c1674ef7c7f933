"""A tiny sentence model with random weights, laid out as sentence-transformers saves one."""

import json

import torch
from transformers import BertConfig, BertModel

from tests.support.tokenizers import VOCABULARY, tiny_tokenizer


def write_embedder(folder, pooling=None, max_tokens=64, prompts=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(folder)
    tokenizer = tiny_tokenizer("none")
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    files = {
        "modules.json": [{"path": "", "type": "models.Transformer"}, {"path": "1_Pooling", "type": "models.Pooling"}],
        "sentence_bert_config.json": {"max_seq_length": max_tokens},
        "config_sentence_transformers.json": {"prompts": prompts},
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
