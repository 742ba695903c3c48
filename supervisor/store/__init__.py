"""Contents by their SHA-256, shared by all runs (docs/formats.md)."""
