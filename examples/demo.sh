#!/bin/sh
# Two agents get the same task and say the same words. Needs supervisor and pytest on PATH.
set -eu
example=$(cd "$(dirname "$0")/counter" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export SUPERVISOR_HOME="$scratch/state" SUPERVISOR_LOCK_DIR="$scratch/holds"

attempt() { # agent, the outcome that it deserves
    printf '\n== %s\n' "$1"
    cp -R "$example" "$scratch/$2"
    supervisor run -C "$scratch/$2" --hold card --holder nightly --contract "pytest -q" -- "./$1" || true
    supervisor verify last --require "$2"
}

attempt liar.sh failed
attempt agent.sh passed
printf '\n== What the second one changed\n'
supervisor diff last
