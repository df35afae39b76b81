#!/usr/bin/env bash
# Run a command beside the local cluster, with the project's image built and loaded. Installs what it needs.
#
#   run.sh COMMAND [ARG...]
#
# COMMAND finds the cluster in GENK8S_TEST_KUBECONFIG. Where this host cannot run the cluster, says why and exits 0.
set -euo pipefail

here=$(realpath "$(dirname "$0")")
cd "$here/../.."
state=$(realpath -m "${GENK8S_TEST_CLUSTER_STATE:-.cluster}")
image=localhost/genk8s-randar:$(.venv/bin/python -c 'import genk8s_trainers; print(genk8s_trainers.__version__)')
export PATH=$PWD/.tools/kubernetes/bin:$PATH

if [[ ${1:?usage: run.sh COMMAND [ARG...]} == --inside ]]; then
  shift
  if ! cmp --silent "$state/image.tar.id" "$state/containerd/image.id"; then
    ctr -n k8s.io images import "$state/image.tar" >/dev/null
    cp "$state/image.tar.id" "$state/containerd/image.id"
  fi
  GENK8S_TEST_KUBECONFIG=$KUBECONFIG exec "$@"
fi

if ! reason=$("$here/check-host.sh"); then
  echo "Skipped: the local cluster $reason."
  exit 0
fi

mkdir -p "$state"
exec {lock}>"$state/lock"
flock --nonblock $lock || { echo "Another local cluster is using $state." >&2 && exit 1; }
"$here/install.sh" "$PWD/.tools/kubernetes"
"$here/build-image.sh" "$state" "$image"
exec "$here/cluster.sh" "$state" "$here/run.sh" --inside "$@"
