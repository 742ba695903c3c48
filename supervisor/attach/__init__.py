"""The screen of a job that was started with `--tty`, and the two ends of `supervisor attach`."""
