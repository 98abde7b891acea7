//! Where the programs that the sandbox runs come from.

use std::{
    env,
    fs::File,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    sync::OnceLock,
};

use anyhow::{Context, Result, anyhow, ensure};

const KUBERNETES: [&str; 5] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// One of etcd, kubectl and the control plane's servers. The first call installs them if need be.
pub fn kubernetes(name: &str) -> Result<PathBuf> {
    static FOLDERS: OnceLock<Result<Vec<PathBuf>, String>> = OnceLock::new();
    let folders = FOLDERS.get_or_init(|| kubernetes_folders().map_err(|error| format!("{error:#}")));
    let folders = folders.as_ref().map_err(|error| anyhow!("{error}"))?;
    find(folders, name).with_context(|| format!("{name} is missing from {folders:?}"))
}

fn find(folders: &[PathBuf], name: &str) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}

fn kubernetes_folders() -> Result<Vec<PathBuf>> {
    let mut folders: Vec<PathBuf> = env::var_os("KUBEBUILDER_ASSETS").map(Into::into).into_iter().collect();
    folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    if KUBERNETES.iter().all(|name| find(&folders, name).is_some()) {
        return Ok(folders);
    }
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("install-kubernetes.sh");
    let installed = run_installer(&script, &[])?;
    ensure!(
        installed.status.success(),
        "{} failed. Put {} on PATH or in KUBEBUILDER_ASSETS.",
        script.display(),
        KUBERNETES.join(", ")
    );
    Ok(vec![String::from_utf8(installed.stdout)?.trim().into()])
}

/// Such as `promtool`, or `helm3` for that major version of `helm`. The first call installs it if need be.
pub fn tool(name: &str) -> Result<PathBuf> {
    Ok(installed(name)?.join("bin").join(name.trim_end_matches(char::is_numeric)))
}

/// The folder of one set of `scripts/install-tools.sh`, installed if need be.
pub fn installed(name: &str) -> Result<PathBuf> {
    let script = repository().join("scripts/install-tools.sh");
    ensure!(run_installer(&script, &[name])?.status.success(), "{} failed", script.display());
    Ok(repository().join(format!(".tools/{name}")))
}

/// One run at a time, since tests and the sandboxes that they start may all ask at once.
fn run_installer(script: &Path, args: &[&str]) -> Result<Output> {
    let turn = File::open(script)?;
    turn.lock()?;
    Ok(Command::new(script).args(args).stderr(Stdio::inherit()).output()?)
}

/// The folder that cargo built the running program's profile into, such as `target/debug`.
pub fn profile_folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let folder = program.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
    Ok(folder.context("the running program has no folder")?.into())
}

/// A binary of this workspace, from beside the running program.
pub fn built(name: &str) -> Result<PathBuf> {
    let path = profile_folder()?.join(name);
    ensure!(path.is_file(), "{} is missing. Run cargo build --workspace first.", path.display());
    Ok(path)
}

/// A function's binary. A zip in `OFFRAMP_FUNCTIONS_DIR` is unpacked into `scratch`.
pub fn function(name: &str, scratch: &Path) -> Result<PathBuf> {
    let Some(package) = package_folder(name) else { return built(&format!("offramp-{name}")) };
    let zip = package.join("bootstrap.zip");
    // The zip is what gets deployed, so it wins over a loose binary that may be older.
    if !zip.is_file() {
        let loose = package.join("bootstrap");
        ensure!(
            loose.is_file(),
            "{} has no bootstrap or bootstrap.zip. Run make package.",
            package.display()
        );
        return Ok(loose);
    }
    let folder = scratch.join(name);
    if !folder.exists() {
        let unzip = Command::new("unzip").arg("-q").arg(&zip).arg("-d").arg(&folder).status();
        ensure!(unzip.context("unzip is needed")?.success(), "cannot unpack {}", zip.display());
    }
    Ok(folder.join("bootstrap"))
}

pub fn package_folder(name: &str) -> Option<PathBuf> {
    // cargo test runs in the package's folder, while people give paths from the repository's root.
    Some(repository().join(env::var_os("OFFRAMP_FUNCTIONS_DIR")?).join(format!("offramp-{name}")))
}
