"""Named holds, shared by every user and version on a machine (docs/holds.md)."""
