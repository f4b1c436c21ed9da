"""How a model is fed and read. The only part that knows model families."""
