//! The script that installs the control plane, against a mirror of the official releases on disk.

use std::{fs, process::Command};

const MAKE_MIRROR: &str = r#"
for arch in amd64 arm64; do
  folder=v1.34.3/bin/linux/$arch etcd=etcd-v3.5.21-linux-$arch
  mkdir -p $folder v3.5.21/$etcd
  for name in kube-apiserver kube-controller-manager kube-scheduler kubectl; do
    echo $name >$folder/$name
    sha256sum <$folder/$name | cut -d' ' -f1 >$folder/$name.sha256
  done
  (cd v3.5.21 && echo etcd >$etcd/etcd && tar -czf $etcd.tar.gz $etcd && sha256sum $etcd.tar.gz >>SHA256SUMS)
done"#;

#[test]
fn releases_are_installed_only_if_they_match_their_checksums() {
    let mirror = tempfile::tempdir().unwrap();
    let shell = |script| {
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&mirror).status().unwrap().success())
    };
    let install = |tools: &str| {
        let url = format!("file://{}", mirror.path().display());
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/install-kubernetes.sh"));
        script.envs([("KUBERNETES_RELEASES", &url), ("ETCD_RELEASES", &url)]);
        script.env("TOOLS_DIR", mirror.path().join(tools)).output().unwrap()
    };
    shell(MAKE_MIRROR);
    let folder = String::from_utf8(install("good").stdout).unwrap();
    for name in ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"] {
        assert_eq!(fs::read_to_string(format!("{}/{name}", folder.trim())).unwrap().trim(), name);
    }

    shell("for file in v1.34.3/bin/linux/*/kubectl; do echo damaged >$file; done");
    for _ in 0..2 {
        let refused = install("bad");
        assert!(!refused.status.success());
        assert!(
            String::from_utf8_lossy(&refused.stderr)
                .contains("kubectl does not match its published checksum")
        );
    }
}
