#!/usr/bin/env bash
# Install Debian's SLURM and munge, without starting or enabling their services. Needs root.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if type slurmctld slurmd sbatch munged ip > /dev/null 2>&1; then
    exit 0
fi
if type sbatch > /dev/null 2>&1 || [[ -e /etc/slurm/slurm.conf ]]; then
    echo "This machine has part of a SLURM, which is left alone. Use a virtual machine." >&2
    exit 2
fi

# The packages' scripts manage their services through these commands.
stubs=$(mktemp -d)
trap 'rm -r "$stubs"' EXIT
for name in invoke-rc.d update-rc.d deb-systemd-helper deb-systemd-invoke; do
    ln -s /bin/true "$stubs/$name"
done
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-upgrade \
    -o "DPkg::Path=$stubs:/usr/sbin:/usr/bin:/sbin:/bin" slurm-wlm munge iproute2
