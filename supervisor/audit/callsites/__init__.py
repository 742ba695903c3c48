"""The places in source code that call a model, and whether each says which turn it belongs to."""
