"""Error capture, patching, threads, stderr output, and text and unit formatting."""
