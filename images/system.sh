# What both images need beside Python: their user, and OpenMPI with the SSH that an MPIJob uses.
# Arguments are further Debian packages.
set -eu
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  openmpi-bin openssh-client openssh-server "$@" >/dev/null
rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
# '*' is no password, but unlike the default '!' does not lock the account against SSH keys.
useradd --create-home --uid 1000 --password '*' trainer
# ssh refuses a file that its group may write, as it may in a checkout made under umask 002.
chmod 644 /etc/kfp-finetune/*
ln -s /etc/kfp-finetune/ssh_config /etc/ssh/ssh_config.d/kfp-finetune.conf
