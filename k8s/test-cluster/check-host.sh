#!/usr/bin/env bash
# Succeed if this host can run the local cluster; otherwise print what it needs.

need() { echo "needs $1" && exit 1; }

[[ $(uname -s) == Linux ]] || need "Linux"
[[ $(id -u) == 0 ]] || need "root"
[[ -d /sys/fs/cgroup/memory ]] || need "cgroup v1, and this host has only v2"
unshare --net --mount --pid --cgroup --fork true 2>/dev/null || need "the right to make Linux namespaces"
grep -qw overlay /proc/filesystems || need "the overlay file system"
command -v apt-get >/dev/null || need "Debian's packages (apt-get)"
