"""Turns ExecuTorch and llama.cpp logs into the records that a live engine would have given."""
