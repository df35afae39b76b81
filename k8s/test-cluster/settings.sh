# shellcheck shell=bash
# What run.sh and enter.sh share.

here=$(realpath "$(dirname "$0")")
root=$(realpath "$here/../..")
state=$(realpath -m "${GENK8S_TEST_CLUSTER_STATE:-$root/.cluster}")
version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' "$root/trainers/genk8s_trainers/__init__.py")
# Every image holds every family's code, and each takes a minute or two, so by default only one is built.
export GENK8S_TEST_IMAGES=${GENK8S_TEST_IMAGES:-randar}
export PATH=$root/.venv/bin:$root/.tools/kubernetes/bin:$root/.tools/programs/bin:$PATH
export KUBECONFIG=$state/run/kubeconfig GENK8S_TEST_KUBECONFIG=$state/run/kubeconfig
