"""Looking back at a run: finding it, and what it changed."""
