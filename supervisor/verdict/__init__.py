"""Signing a run's outcome, and verifying it (docs/formats.md)."""
