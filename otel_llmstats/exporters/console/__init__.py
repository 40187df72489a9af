"""The stderr exporters: a line for each load, request and compile, and a summary at exit."""
