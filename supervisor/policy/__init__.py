"""What a run may do and must achieve (docs/policy.md)."""
