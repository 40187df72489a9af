"""A FastAPI service that knows nothing of telemetry.

opentelemetry-instrument uvicorn --app-dir examples service:app
"""

import os
from threading import Thread

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)
app = FastAPI()


def encode(prompt: str):
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )


@app.get("/generate")
def generate(prompt: str, tokens: int = 32):
    inputs = encode(prompt)
    [output] = model.generate(**inputs, max_new_tokens=tokens)
    return tokenizer.decode(output[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@app.get("/stream")
def stream(prompt: str, tokens: int = 32):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = {**encode(prompt), "max_new_tokens": tokens, "streamer": streamer}
    Thread(target=model.generate, kwargs=options).start()
    return StreamingResponse(streamer, media_type="text/plain")
