# Fetches other versions of the servers, under target/servers. It is sourced after servers.sh.

# Prints the path of a package's program, and installs the package first if need be.
from_conda() {
  local prefix=$target/servers/${1/=/-}
  if ! command -v micromamba >/dev/null; then
    echo "This needs micromamba: https://mamba.readthedocs.io" >&2
    return 1
  fi
  [[ -x $prefix/bin/$2 ]] || micromamba create -q -y -p "$prefix" -c conda-forge "$1" >&2
  "$prefix/bin/$2" --version >&2 && echo "$prefix/bin/$2"
}

trixie=$target/servers/trixie

# The system's apt state is left alone.
trixie_apt() {
  apt-get -qq \
    -o Dir::Etc::SourceList="$trixie/sources.list" -o Dir::Etc::SourceParts="$trixie/empty" \
    -o Dir::State="$trixie/state" -o Dir::State::status="$trixie/state/status" \
    -o Dir::Cache="$trixie/cache" -o APT::Sandbox::User="$(id -un)" "$@"
}

unpack_trixie() {
  mkdir -p "$trixie"/{empty,state/lists/partial,cache/archives/partial}
  # With nothing on record as installed, apt fetches every jar that ZooKeeper depends on.
  : >"$trixie/state/status"
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  echo "deb [signed-by=$keyring] http://deb.debian.org/debian trixie main" >"$trixie/sources.list"
  trixie_apt update --error-on=any
  trixie_apt install -y --download-only --no-install-recommends libzookeeper-java
  (cd "$trixie/cache/archives" && trixie_apt download etcd-server etcd-client)
  rm -rf "$trixie/root.partial"
  for package in "$trixie"/cache/archives/{etcd-*,lib*-java_*}.deb; do
    dpkg-deb --extract "$package" "$trixie/root.partial"
  done
  mv "$trixie/root.partial" "$trixie/root"
}

# Has the testkit start Debian trixie's etcd 3.5 and ZooKeeper 3.9.
use_trixies_etcd_and_zookeeper() {
  [[ -d $trixie/root ]] || unpack_trixie
  # ZooKeeper's own jar comes last. Its manifest names the system's older jars, which must not win.
  local class_path=
  for jar in commons-cli commons-io jackson-{annotations,core,databind} jctools-core metrics-core \
    netty-{buffer,codec,common,handler,resolver,transport,transport-native-epoll,transport-native-unix-common} \
    slf4j-{api,simple} snappy-java zookeeper-jute zookeeper; do
    class_path+=${class_path:+:}$(realpath -e "$trixie/root/usr/share/java/$jar.jar")
  done
  export LOCK_TEST_ZK_CLASSPATH=$class_path LOCK_TEST_ETCD_SERVER=$trixie/root/usr/bin/etcd
  "$LOCK_TEST_ETCD_SERVER" --version
  java -cp "$class_path" org.apache.zookeeper.version.VersionInfoMain
}
