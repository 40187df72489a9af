"""The recorders that run on the caller's thread: loads, requests, streams and timers."""
