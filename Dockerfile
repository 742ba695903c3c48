# The image for compose.yaml: supervisor, in an environment of its own, on top of whatever your jobs need.
#
#   docker build -t supervisor .
#   docker build -t supervisor --build-arg BASE=my-training-image .
#
# The base needs Python 3.10 to 3.13 with venv, and git if the workspace is a repository.
ARG BASE=python:3.13-bookworm

FROM ${BASE} AS build
USER root
COPY . /source
RUN python3 -m venv /opt/supervisor \
    && /opt/supervisor/bin/pip install --no-cache-dir --disable-pip-version-check --quiet /source

FROM ${BASE}
USER root
COPY --from=build /opt/supervisor /opt/supervisor
# A new volume takes its mode from this folder, and the container may run as any user.
RUN ln -s /opt/supervisor/bin/supervisor /usr/local/bin/supervisor && install -d -m 1777 /state
ENV LANG=C.UTF-8 HOME=/state SUPERVISOR_HOME=/state/supervisor
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT []
CMD ["supervisor", "daemon"]
