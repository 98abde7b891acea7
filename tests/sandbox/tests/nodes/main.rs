//! Tests on real kubelets, containerd and kube-proxy. They need root on Linux, so only `make test-nodes` runs them.

mod cases;
mod isolation;
mod retirements;
