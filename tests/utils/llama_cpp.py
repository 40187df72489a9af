"""A tiny GGUF with random weights, and the environment that has llama.cpp."""

import string

import gguf
import numpy as np

from tests.utils.processes import ROOT, require_program

BIN = ROOT / ".envs" / "llama-cpp" / "bin"
CONTEXT = 2048
END = 2

_SPECIAL = ["<unk>", "<s>", "</s>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LETTERS = [*string.ascii_lowercase, "▁"]
VOCABULARY = [*_SPECIAL, *_BYTES, *_LETTERS]


def python():
    """The Python that has llama-cpp-python and this package; `otel-llmstats` is beside it."""
    return program("python")


def program(name):
    return require_program(str(BIN / name))


def save(directory, name="tiny.gguf"):
    """Writes the model and returns its path.

    A prompt is the start token, then one token a letter or space. Unless a logit bias says
    otherwise the model writes only letters, so it runs to the length asked for.
    """
    path, width, random = directory / name, 32, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(1)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_tokenizer(writer)

    def weights(rows):
        return random.normal(0, 0.05, (rows, width)).astype(np.float32)

    # The first feature is large for every token, and the output layer turns it into letters.
    embeddings, output = weights(len(VOCABULARY)) * 20, weights(len(VOCABULARY)) * 10
    embeddings[:, 0], output[:, 0] = 5, -8
    output[-len(_LETTERS) : -1, 0] = 0
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", output)
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(width, np.float32))
    for layer in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{layer}.weight", weights(width))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer):
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(VOCABULARY)
    writer.add_token_scores([0.0] * len(VOCABULARY))
    writer.add_token_types(
        [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL]
        + [kinds.BYTE] * len(_BYTES)
        + [kinds.NORMAL] * len(_LETTERS)
    )
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(END)
    writer.add_add_space_prefix(False)
    writer.add_chat_template("{% for message in messages %}{{ message.content }} {% endfor %}")
