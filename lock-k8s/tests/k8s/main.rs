//! The contract on a real API server, with a kubeconfig that the testkit has made.

/// `scripts/test` leaves this module out where there is no `kube-apiserver`.
mod kubernetes {
    use lock_k8s::K8sLock;
    use lock_testkit::{Backend::Kubernetes, Site};

    mod conformance {
        use super::*;

        lock_testkit::conformance!(K8sLock, Site::shared(Kubernetes));
        lock_testkit::services!(K8sLock, Site::shared(Kubernetes));
    }

    mod deployments;

    mod faults {
        use super::*;

        lock_testkit::faults!(K8sLock, Kubernetes);
        lock_testkit::service_faults!(K8sLock, Site::shared(Kubernetes));
    }
}
