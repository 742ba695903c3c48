"""The logs of Claude Code, Codex and mini-swe-agent, read into one model."""
