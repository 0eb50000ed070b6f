#!/usr/bin/env bash
# Installs what the test beds need: Slurm and Open MPI from Debian (as root), and kube-apiserver, etcd and kubectl from
# conda-forge (with micromamba, mamba or conda) into the virtual environment named by the argument.
set -euo pipefail
kubernetes="$(realpath "${1:-.venv}")/testbeds/kubernetes"
PATH=$PATH:/usr/sbin:/sbin

install_slurm() {
  hash slurmctld slurmd sbatch munged ip openssl mpirun 2>/dev/null && return
  if [ "$(id -u)" != 0 ] || ! hash apt-get 2>/dev/null; then
    echo "The Slurm test bed needs root on Debian or Ubuntu." >&2
    return 1
  fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    slurmctld slurmd slurm-client munge iproute2 openssl openmpi-bin >/dev/null
}

install_kubernetes() {
  [ -x "$kubernetes/bin/kube-apiserver" ] && return
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "The Kubernetes test bed comes from conda-forge. Install micromamba, mamba or conda." >&2
    return 1
  fi
  "$conda" create --quiet --yes --prefix "$kubernetes" --override-channels --channel conda-forge \
    kubernetes-server=1.34 kubernetes-client=1.34 etcd >/dev/null
}

install_slurm &
slurm=$!
install_kubernetes &
status=0
wait $! || status=$?
wait $slurm || status=$?
exit $status
