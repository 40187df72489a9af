"""Whisper, and prompts with images."""

import PIL.Image
import pytest
import torch
import transformers

import otel_llmstats
from tests.utils import models
from tests.utils.spans import seconds, usage

pytestmark = pytest.mark.usefixtures("instrumented")

END, START, NO_TIMESTAMPS, WINDOW = 0, 1, 19, 20
TIMESTAMP = NO_TIMESTAMPS + 1
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = {**SMALL, "image_size": 8, "patch_size": 4}


@pytest.fixture
def whisper():
    torch.manual_seed(0)
    ids = {"pad_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=32,
        num_mel_bins=4,
        d_model=16,
        max_source_positions=WINDOW // 2,
        max_target_positions=32,
        bos_token_id=START,
        begin_suppress_tokens=None,
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **ids,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **ids, no_timestamps_token_id=NO_TIMESTAMPS, is_multilingual=False, max_length=32
    )
    return model


class Say(transformers.LogitsProcessor):
    """Has each run of the decoder give the next of these texts."""

    def __init__(self, *texts):
        self.runs, self._texts, self._length = 0, texts, 99

    def __call__(self, input_ids, scores):
        if input_ids.shape[1] <= self._length:
            self._text = iter(self._texts[self.runs % len(self._texts)])
            self.runs += 1
        self._length = input_ids.shape[1]
        scores = torch.full_like(scores, -1e9)
        scores[:, next(self._text)] = 0
        return scores


def sound(*frames):
    mask = torch.arange(max(frames)) < torch.tensor(frames)[:, None]
    return {"input_features": torch.randn(len(frames), 4, max(frames)), "attention_mask": mask}


@pytest.mark.parametrize(("limit", "expected"), [(9, (4, "stop")), (2, (2, "length"))])
def test_a_short_recording(whisper, telemetry, limit, expected):
    models.slow_down(whisper.model.encoder, [0.2])
    whisper.generate(**sound(WINDOW), logits_processor=[Say([5, 6, 7, END])], max_new_tokens=limit)
    [request] = telemetry.requests()
    assert usage(request) == (None, expected[0], (expected[1],))
    assert seconds(telemetry.spans("prefill")[0]) >= 0.2


def test_a_long_recording_is_one_request(whisper, telemetry):
    def run():
        # Whisper drops what follows the last pair of timestamps, and hears that part again.
        cut_short = [TIMESTAMP, 5, TIMESTAMP + 5, TIMESTAMP + 5, 6, 7, END]
        say = Say(cut_short, [TIMESTAMP, 6, 7, 8, TIMESTAMP + 9, END])
        output = whisper.generate(**recordings, return_timestamps=True, logits_processor=[say])
        assert say.runs > 3
        return output

    recordings = sound(3 * WINDOW, WINDOW + 5)
    output = run()
    otel_llmstats.uninstrument()
    assert torch.equal(output, run())
    [request] = telemetry.requests()
    returned = int((output != END).sum())
    assert usage(request) == (None, returned + 2, ("stop", "stop"))
    assert request.attributes["llmstats.batch_size"] == 2
    assert telemetry.total("llmstats.tokens") == returned + 2
    assert len(telemetry.spans("prefill")) == len(telemetry.spans("decode")) == 1


def test_an_attempt_that_is_thrown_away_is_not_output(whisper, telemetry):
    say = Say([*[5] * 28, END], [5, 6, END])
    output = whisper.generate(
        **sound(WINDOW), logits_processor=[say], temperature=(0, 1.0), compression_ratio_threshold=1
    )
    assert (say.runs, output.tolist()) == (2, [[5, 6]])
    assert [usage(span) for span in telemetry.requests()] == [(None, 3, ("stop",))]
    assert telemetry.total("llmstats.tokens") == 3


def test_a_failure_in_a_later_window(whisper, telemetry):
    say = Say([TIMESTAMP, 5, TIMESTAMP + 9, END], [])
    with pytest.raises(StopIteration):
        whisper.generate(**sound(3 * WINDOW), return_timestamps=True, logits_processor=[say])
    assert [usage(span) for span in telemetry.requests()] == [(None, None, ("error",))]


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=models.llama().config,
        image_token_index=28,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def test_a_chat_that_a_processor_renders_is_a_chat(telemetry):
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        models.tokenizer(),
        patch_size=4,
        image_token="?",
        chat_template="?{{ messages[0].content[1].text }}",
    )
    image = PIL.Image.new("RGB", (8, 8))
    content = [{"type": "image", "image": image}, {"type": "text", "text": "abc"}]
    plain = processor(images=image, text="?ab", return_tensors="pt")
    chat = processor.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    for inputs in (chat, plain):
        llava().generate(**inputs, max_new_tokens=1)
    assert [(span.name.split()[0], usage(span)[0]) for span in telemetry.requests()] == [
        ("chat", 7),
        ("text_completion", 6),
    ]


def test_an_images_tokens_are_input_and_encoding_it_is_prefill(telemetry):
    model = llava()
    models.slow_down(model.model.vision_tower, [0.2])
    prompt = torch.tensor([[3, *[28] * 4, 4, 5]])  # as its processor lays out an image's patches
    model.generate(prompt, pixel_values=torch.randn(1, 3, 8, 8), max_new_tokens=3, min_new_tokens=3)
    assert [usage(span) for span in telemetry.requests()] == [(7, 3, ("length",))]
    assert seconds(telemetry.spans("prefill")[0]) >= 0.2


def test_input_tokens_are_absent_where_the_ids_leave_the_image_out(telemetry):
    config = transformers.GitConfig(vision_config=VISION, vocab_size=200, **SMALL)
    model = transformers.GitForCausalLM(config).eval()
    image = torch.randn(1, 3, 8, 8)
    model.generate(torch.tensor([[3, 4]]), pixel_values=image, max_new_tokens=3, min_new_tokens=3)
    assert [usage(span) for span in telemetry.requests()] == [(None, 3, ("length",))]
    assert "llmstats.prefill.tokens_per_second" not in telemetry.spans("prefill")[0].attributes
