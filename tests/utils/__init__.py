"""Real processes and servers for the tests, all on the loopback address."""
