#!/bin/sh
# Give the image what RDMA needs: the verbs library, and FOLDER/entry/python, with which a pod can lock memory.
set -eu

folder=${1:?usage: prepare-rdma.sh FOLDER}

# Without this library NCCL falls back to TCP, and says nothing.
if ! ldconfig -p | grep -q libibverbs.so.1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends libibverbs1 ibverbs-providers >/dev/null
  apt-get clean
  rm -rf /var/lib/apt/lists/*
fi

mkdir "$folder/entry"
g++ -O2 -DPYTHON="\"$folder/bin/python\"" -o "$folder/entry/python" "$(dirname "$0")/lock-memory.cpp"
# This is `setcap cap_ipc_lock=p`. With `=ep`, a pod that lacks the capability could not run the file.
python3 -c 'import os, struct, sys
os.setxattr(sys.argv[1], "security.capability", struct.pack("<5I", 0x02000000, 1 << 14, 0, 0, 0))' "$folder/entry/python"
