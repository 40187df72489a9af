"""Which operators a model uses, how often, and for how long."""
