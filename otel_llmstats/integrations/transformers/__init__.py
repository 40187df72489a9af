"""Hugging Face transformers: `from_pretrained`, `generate`, and the tokenizing before it."""
