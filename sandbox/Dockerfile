# A default image for `supervisor run --image`: Python, Node, git and a compiler.
#
#   docker build -t supervisor-default sandbox
#
# An image needs nothing of supervisor's. It runs as the caller, with a read-only root and without its
# entry point, so install here whatever the agent must not have to install in the workspace.
ARG BASE=debian:stable-slim
FROM ${BASE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl git jq less nodejs npm procps \
        python-is-python3 python3-dev python3-pip python3-pytest python3-venv ripgrep \
    && rm -rf /var/lib/apt/lists/*
ENV LANG=C.UTF-8
