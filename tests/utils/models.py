"""Tiny transformers models with random weights, and ways to steer and slow them."""

import string
import time
import types

import tokenizers
import torch
import transformers

PAD = EOS = 0
VOCABULARY = ["<eos>", *string.ascii_lowercase, " ", "?"]


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, **changes}
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        num_attention_heads=2,
        initializer_range=0.5,
        bos_token_id=1,
        eos_token_id=EOS,
        pad_token_id=PAD,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=len(VOCABULARY),
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=PAD,
        eos_token_id=EOS,
        pad_token_id=PAD,
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def tokenizer():
    """One token a character; the pad token is the end token."""
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="?"))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        pad_token="<eos>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}?",
    )


def save(directory):
    llama().save_pretrained(directory)
    tokenizer().save_pretrained(directory)
    return directory


class EndAfter(transformers.LogitsProcessor):
    """Makes row n produce exactly `lengths[n]` tokens, the last being the end token."""

    def __init__(self, *lengths):
        self._lengths, self._start = lengths, None

    def __call__(self, input_ids, scores):
        self._start = input_ids.shape[1] if self._start is None else self._start
        ending = torch.tensor(self._lengths) == input_ids.shape[1] - self._start + 1
        ending = ending.repeat_interleave(len(scores) // len(ending))
        scores, ending = scores.clone(), ending.to(scores.device)
        scores[~ending, EOS] = -torch.inf
        scores[ending, EOS + 1 :] = -torch.inf
        return scores


def slow_down(module, delays_s):
    """Sleeps for the next of these before each of the module's forward passes."""
    delays = iter(delays_s)
    module.register_forward_pre_hook(lambda *_: time.sleep(next(delays, 0)))


def defer_stop_check(monkeypatch, synchronize=lambda: None):
    """Has transformers run its real deferred check, which it keeps for GPUs, on the CPU."""
    event = types.SimpleNamespace(record=lambda: None, synchronize=synchronize)
    monkeypatch.setattr(torch, "Event", lambda **_: event)
    check = transformers.generation.utils.DeferredStopCheck
    monkeypatch.setattr(check, "is_supported", staticmethod(lambda *_, **__: True))
