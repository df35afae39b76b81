# shellcheck shell=bash
# What run.sh and enter.sh share.

here=$(realpath "$(dirname "$0")")
root=$(realpath "$here/../..")
state=$(realpath -m "${GENK8S_TEST_CLUSTER_STATE:-$root/.cluster}")
image=localhost/genk8s-randar:$("$root/.venv/bin/python" -c 'import genk8s_trainers; print(genk8s_trainers.__version__)')
export PATH=$root/.venv/bin:$root/.tools/kubernetes/bin:$root/.tools/programs/bin:$PATH
export KUBECONFIG=$state/run/kubeconfig GENK8S_TEST_KUBECONFIG=$state/run/kubeconfig
