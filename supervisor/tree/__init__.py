"""A workspace as a tree of versions: reading it safely, its digest, and its manifest."""
