"""Looking back at a run: finding it, its timeline and its trees, and restoring, exporting or pruning it."""
