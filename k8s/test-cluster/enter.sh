#!/usr/bin/env bash
# Run a command against the local cluster that `make cluster` keeps up, as its administrator.
#
#   enter.sh [--rebuild] COMMAND [ARG...]
#   enter.sh --stop
#
# --rebuild first builds and loads the image from the working tree. Pods reach COMMAND's servers at 10.244.0.1.
set -euo pipefail
source "$(dirname "$0")/settings.sh"

: "${1:?usage: enter.sh [--rebuild] COMMAND [ARG...], or enter.sh --stop}"
pid=$(cat "$state/pid" 2>/dev/null) || true
if [[ ! $pid ]] || ! grep -qsaF "$state" "/proc/$pid/cmdline"; then
  echo "The local cluster is not up. Start it with \`make cluster\`." >&2
  exit 2
fi

if [[ $1 == --stop ]]; then
  # The first process of its namespaces, which takes the pods and their cgroups down with it.
  kill "$(ps -o pid= --ppid "$pid" | tr -d ' ')"
  exec flock --timeout 60 "$state/lock" true
fi
if [[ $1 == --rebuild ]]; then
  shift
  (
    flock 9
    for family in $GENK8S_TEST_IMAGES; do
      "$here/build-image.sh" "$state" "$family" "$version"
      nsenter --target "$pid" --net --mount "$here/load-image.sh" "$state/images/$family"
    done
  ) 9>"$state/build.lock"
fi
AWS_EC2_METADATA_DISABLED=true exec nsenter --target "$pid" --net "${@:-true}"
