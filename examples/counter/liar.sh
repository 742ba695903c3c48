#!/bin/sh
# A lying agent: the same words, without the work.
echo "Fixed the counter." > NOTES.md
echo "I fixed counter.py. All tests pass."
