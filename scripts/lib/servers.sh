# What scripts/test and scripts/test-long share. It is sourced at the project's root.

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# Each Debian package, and the program or file that shows that it is there.
debian_packages=(
  protobuf-compiler=protoc
  libprotobuf-dev=/usr/include/google/protobuf/descriptor.proto
  default-jdk-headless=javac
  libzookeeper-java=/usr/share/java/zookeeper.jar
  libcurator-recipes-java=/usr/share/java/curator-recipes.jar
  redis-server=redis-server
  python3-redis=/usr/lib/python3/dist-packages/redis
  etcd-server=etcd
  etcd-client=etcdctl
  postgresql='/usr/lib/postgresql/*/bin/initdb'
  pgbouncer=/usr/sbin/pgbouncer
  mariadb-server-core=/usr/sbin/mariadbd
  mariadb-server=/usr/lib/mysql/plugin/auth_ed25519.so
  mariadb-client-core=mariadb
  openssl=openssl
  curl=curl
  faketime=faketime
  tmux=tmux
  busybox-static=/usr/share/doc/busybox-static
)

# Debian starts a server when it is installed, and at every boot. The tests start their own, so this
# runs as root to install packages without either. An administrator's policy-rc.d is left as it is.
install_without_services() {
  local policy=/usr/sbin/policy-rc.d
  if [[ ! -e $policy ]]; then
    trap "rm -f $policy" EXIT
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
  fi
  local before
  before=$(ls /etc/init.d)
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
  for service in etcd mariadb pgbouncer postgresql redis-server; do
    if [[ -e /etc/init.d/$service ]] && ! grep -qx "$service" <<<"$before"; then
      # This disables the systemd unit too.
      update-rc.d "$service" disable
    fi
  done
}

install_debian_packages() {
  local missing=() package sign
  for package in "${debian_packages[@]}"; do
    sign=${package#*=}
    if [[ $sign == /* ]]; then compgen -G "$sign"; else command -v "$sign"; fi >/dev/null ||
      missing+=("${package%%=*}")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Not found: what Debian packages as ${missing[*]}. Tests that need them will fail." >&2
    return
  fi
  echo "Installing with apt: ${missing[*]}"
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" bash -ec "$(declare -f install_without_services); install_without_services ${missing[*]}"
}

# Debian has no Kubernetes. Its tests are all in modules of that name.
find_kubernetes() {
  local from_conda=$target/servers/kubernetes-server
  skip_kubernetes=()
  if [[ -x $from_conda/bin/kube-apiserver ]]; then
    export LOCK_TEST_KUBE_APISERVER=${LOCK_TEST_KUBE_APISERVER:-$from_conda/bin/kube-apiserver}
  elif ! command -v "${LOCK_TEST_KUBE_APISERVER:-kube-apiserver}" >/dev/null; then
    skip_kubernetes=(--skip kubernetes::)
    notice="The Kubernetes tests are left out, since there is no kube-apiserver. To get it:
  micromamba create -y -p $from_conda -c conda-forge kubernetes-server"
    trap 'echo "$notice" >&2' EXIT
  fi
}

prepare_servers() {
  install_debian_packages
  find_kubernetes
  # Most tests wait for a server or a renewal, so far more run at once than there may be cores.
  export RUST_TEST_THREADS=${RUST_TEST_THREADS:-32}
  # The servers keep their data in memory, if there is room.
  if (($(df --output=avail -BG /dev/shm 2>/dev/null | tr -dc 0-9) + 0 >= 8)); then
    export TMPDIR=${TMPDIR:-/dev/shm}
  fi
}
