//! The release archive: the binary, its completions, the manual and the deployment files.

use std::{
    env::consts::{ARCH, OS},
    fs::File,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::cargo::run;

const FROM_REPOSITORY: [&str; 7] = [
    "README.md",
    "CHANGELOG.md",
    "LICENSE-MIT",
    "LICENSE-APACHE",
    "docs",
    "deploy",
    "examples",
];

/// What running the examples leaves in a checkout.
const LEFT_BY_EXAMPLES: [&str; 3] = ["node_modules", ".venv", "__pycache__"];

/// Packs the release build under `target`, and returns the archive.
pub(crate) fn pack(target: &Path) -> Result<PathBuf> {
    let name = format!("postrider-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let dist = target.join("dist");
    let folder = dist.join(&name);
    let archive = dist.join(format!("{name}.tar.gz"));
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir_all(folder.join("completions"))?;
    let binary = folder.join("postrider");
    std::fs::copy(target.join("release/postrider"), &binary)?;
    for (shell, file) in [
        ("bash", "postrider.bash"),
        ("zsh", "_postrider"),
        ("fish", "postrider.fish"),
    ] {
        let script = File::create(folder.join("completions").join(file))?;
        run(Command::new(&binary)
            .args(["completions", shell])
            .stdout(script))?;
    }
    run(Command::new("cp")
        .current_dir(postrider_install::repository())
        .arg("-R")
        .args(FROM_REPOSITORY)
        .arg(&folder))?;
    run(Command::new("tar")
        .current_dir(&dist)
        // Without this, macOS adds a `._` file for each file that has extended attributes.
        .env("COPYFILE_DISABLE", "1")
        .args(LEFT_BY_EXAMPLES.map(|folder| format!("--exclude={folder}")))
        .arg("-czf")
        .arg(&archive)
        .arg(&name))?;
    Ok(archive)
}
