//! What is particular to etcd.

mod deployments;
mod history;
mod hosted;

/// A value in what `etcdctl --write-out=fields` printed.
pub(crate) fn field(fields: &str, name: &str) -> String {
    let line = fields.lines().find_map(|line| line.strip_prefix(&format!("\"{name}\" : ")));
    line.unwrap().trim_matches('"').to_owned()
}
