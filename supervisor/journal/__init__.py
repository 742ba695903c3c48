"""The hash-chained journal, format 1 (docs/formats.md)."""
