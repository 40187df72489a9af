"""Tiny ExecuTorch models, each with its tokenizer. Exporting one takes seconds, so share it."""

import tokenizers
import torch
from executorch.exir import to_edge

CONTEXT = 512
IMAGE_TOKENS = 4

_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_IDS = {token: index for index, token in enumerate([*_ALPHABET, "<s>", "</s>"])}
_LENGTH = torch.export.Dim("length", max=CONTEXT)


def _next_token_logits():
    """Row n scores what follows token n. Most lead into the alphabet, which goes round for ever.

    A full stop leads to the end token in three steps, and `#` to half of a UTF-8 character.
    """
    letters = "abcdefghijklmnopqrstuvwxyz"
    follows = dict(zip(letters, letters[1:] + "a", strict=True))
    follows |= {".": "1", "1": "2", "2": "</s>", "#": "Ã", "Ã": "©"}
    logits = torch.zeros(len(_IDS), len(_IDS))
    for token, index in _IDS.items():
        logits[index, _IDS[follows.get(token, "a")]] = 100
    return logits


class _Embedding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(_next_token_logits())

    def forward(self, ids):
        return self.table(ids)


def _last_position(logits):
    """With idle work, so that loading and each step outlast a tick of the runner's clock."""
    return logits[:, -1] + logits.repeat(1, 1, 80).sum() * 0


class _Text(_Embedding):
    def forward(self, ids):
        return _last_position(self.table(ids))


class _Decoder(torch.nn.Module):
    def forward(self, embeddings, position):
        return _last_position(embeddings) + position.sum() * 0


class _Vision(torch.nn.Module):
    def forward(self, image):
        return image.sum() * torch.ones(1, IMAGE_TOKENS, len(_IDS))


def save(directory, name="tiny.pte"):
    """A model for `TextLLMRunner`. Returns its path and the tokenizer's, as the runner takes them.

    A prompt is one token a byte. One that ends in a letter runs to the length asked for.
    """
    return _save(directory, name, {"forward": _export_for_ids(_Text())}, use_kv_cache=False)


def save_multimodal(directory, name="tiny-vision.pte"):
    """The same for `MultimodalRunner`. It takes float images of 3 × 2 × 2."""
    step = torch.zeros(1, 3, len(_IDS)), torch.zeros(1, dtype=torch.long)
    methods = {
        "token_embedding": _export_for_ids(_Embedding()),
        "text_decoder": torch.export.export(_Decoder(), step, dynamic_shapes=({1: _LENGTH}, None)),
        "vision_encoder": torch.export.export(_Vision(), (torch.zeros(1, 3, 2, 2),)),
    }
    return _save(directory, name, methods, use_kv_cache=True)


def _export_for_ids(module):
    ids = torch.zeros(1, 3, dtype=torch.long)
    return torch.export.export(module, (ids,), dynamic_shapes=({1: _LENGTH},))


def _save(directory, name, methods, use_kv_cache):
    constants = {
        "get_max_seq_len": CONTEXT,
        "get_max_context_len": CONTEXT,
        "use_kv_cache": use_kv_cache,
        "enable_dynamic_shape": True,
        "get_eos_ids": [_IDS["</s>"]],
    }
    model_path, tokenizer_path = directory / name, directory / "tokenizer.json"
    model_path.write_bytes(to_edge(methods, constant_methods=constants).to_executorch().buffer)

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(_IDS, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(tokenizer_path))
    return str(model_path), str(tokenizer_path)
