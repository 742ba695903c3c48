# The daemon and its dashboard. docs/dashboard.md explains the variables and the limits.
#
#   export WORKSPACE=~/project RUN_AS=$(id -u):$(id -g)
#   docker compose up -d                       with GPUs: docker compose --profile gpu up -d supervisor-gpu
#   docker compose exec supervisor supervisor run --detach --contract "make test" -- ./agent.sh
#   docker compose exec supervisor supervisor dashboard

x-daemon: &daemon
  image: supervisor
  build:
    context: .
    args:
      BASE: ${BASE:-python:3.13-bookworm}
  user: ${RUN_AS:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The dashboard listens on loopback alone, so it needs the host's. A published port would be open to other containers.
  network_mode: host
  shm_size: ${SHM_SIZE:-8gb}
  restart: unless-stopped
  # On a stop, the daemon ends its runs and waits until they are sealed. This must outlast limits.grace and the last scan.
  stop_grace_period: ${STOP_GRACE:-5m}
  environment:
    SUPERVISOR_LOCK_DIR: /run/lock/supervisor
    SUPERVISOR_DASHBOARD_PORT: ${SUPERVISOR_DASHBOARD_PORT:-}
    SUPERVISOR_MAX_RUNS: ${SUPERVISOR_MAX_RUNS:-}
  volumes:
    - state:/state
    - &workspace ${WORKSPACE:?set it to the folder in which jobs are to run}:/workspace
    - &locks locks:/run/lock/supervisor:nocopy
  healthcheck:
    test: [CMD, supervisor, dashboard, --check]
    interval: 1m
    timeout: 30s
    start_period: 30s

services:
  supervisor: *daemon

  supervisor-gpu:
    <<: *daemon
    profiles: [gpu]
    volumes: ["gpu-state:/state", *workspace, *locks] # A state folder has one daemon, and both may be up.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  state:
  gpu-state:
  # The machine's own folder. A plain bind mount would create a missing one as root's, and lock everyone out of it.
  locks:
    driver_opts:
      type: none
      o: bind
      device: ${SUPERVISOR_LOCK_DIR:-/run/lock/supervisor}
