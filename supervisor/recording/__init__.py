"""Turning what is observed into journal entries (docs/recording.md)."""
