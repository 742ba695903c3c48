"""The queue. The daemon only starts and watches jobs: each run is a process of its own, and outlives it."""
