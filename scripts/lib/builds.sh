# Builds that differ from the workspace's own, for scripts/test-long. It is sourced at the project's root.

# Checks a program that has lock-any with the features $1, and the further dependencies that follow.
check_beside() {
  local program=$target/beside
  rm -rf "$program"
  mkdir -p "$program/src"
  echo 'fn main() {}' >"$program/src/main.rs"
  printf '%s\n' '[workspace]' '[package]' 'name = "beside"' 'edition = "2024"' '[dependencies]' \
    "lock-any = { path = \"$PWD/lock-any\", features = $1 }" "${@:2}" >"$program/Cargo.toml"
  cargo check --manifest-path "$program/Cargo.toml" --target-dir "$target"
}

# The versions are resolved afresh, as for a user.
neighbours() {
  check_beside '["sqlite"]' 'sqlx = { version = "0.8", features = ["postgres", "runtime-tokio"] }'
  check_beside '["sqlite"]' 'rusqlite = "*"'
  check_beside '["full", "postgres", "mysql", "sqlite", "k8s", "tls"]' \
    'sqlx = { version = "*", features = ["postgres", "sqlite", "runtime-tokio"] }' \
    'diesel = { version = "*", features = ["sqlite"] }' \
    'redis = { version = "*", features = ["tokio-comp"] }' \
    'kube = "*"' 'k8s-openapi = { version = "*", features = ["latest"] }' 'tonic = "*"' 'rustls = "*"'
}

# `tls` and `k8s` build C code, for which only the 32-bit target has a compiler here.
targets() {
  local others=(x86_64-apple-darwin x86_64-pc-windows-gnu) portable=zk,redis,etcd,postgres,mysql
  rustup target add "${others[@]}" i686-unknown-linux-gnu
  for other in "${others[@]}"; do
    cargo check -p lock-any --target "$other" --features "$portable"
  done
  if [[ ! -e /usr/lib32/libc.a ]]; then
    echo "The 32-bit check needs a C library: apt-get install gcc-multilib" >&2
    return 1
  fi
  cargo check -p lock-any --target i686-unknown-linux-gnu --features "$portable,sqlite,k8s-standalone,tls"
}
