#!/usr/bin/env bash
# Run a command beside the local cluster, with the project's image built and loaded. Installs what it needs.
#
#   run.sh COMMAND [ARG...]
#   run.sh --prepare           only installs, builds and loads, so that the next start is quick
#
# COMMAND finds the cluster in GENK8S_TEST_KUBECONFIG. Where this host cannot run the cluster, says why and exits 0,
# or 1 if GENK8S_TEST_CLUSTER_REQUIRED is set.
set -euo pipefail
source "$(dirname "$0")/settings.sh"

if [[ ${1:?usage: run.sh COMMAND [ARG...]} == --inside ]]; then
  shift
  for family in $GENK8S_TEST_IMAGES; do "$here/load-image.sh" "$state/images/$family"; done
  echo "The cluster is up, with the images of: $GENK8S_TEST_IMAGES."
  exec "$@"
fi

if ! reason=$("$here/check-host.sh"); then
  if [[ ${GENK8S_TEST_CLUSTER_REQUIRED-} ]]; then
    echo "GENK8S_TEST_CLUSTER_REQUIRED is set, and the local cluster $reason." >&2
    exit 1
  fi
  echo "Skipped: the local cluster $reason."
  exit 0
fi

mkdir -p "$state"
exec {lock}>"$state/lock"
flock --nonblock $lock || {
  echo "A local cluster is already using $state. Stop it, or run this in it with $here/enter.sh." >&2
  exit 1
}
# The lock is this process's and the cluster's; what the installers leave running must not keep it.
"$here/install.sh" "$root/.tools/kubernetes" {lock}>&-
for family in $GENK8S_TEST_IMAGES; do "$here/build-image.sh" "$state" "$family" "$version" {lock}>&-; done
[[ $1 != --prepare ]] || set -- true
echo $$ >"$state/pid"
exec "$here/cluster.sh" "$state" "$here/run.sh" --inside "$@"
