//! Python and Node programs, and the libraries that their lock files name.

use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    command::checked,
    package::{cache, ensure_allowed, exact_version},
    system::on_path,
};

/// A Python that has the libraries of a folder's `requirements.txt`.
pub fn python_for(project: &Path) -> Result<PathBuf> {
    let probe = "import sys, ensurepip; sys.exit(sys.version_info < (3, 11))";
    let python = match usable("python3", &["-c", probe]) {
        Some(python) => python,
        None => exact_version("python", "3.12")
            .context("there is no Python 3.11 or later that has venv")?
            .join("bin/python3"),
    };
    let requirements = project.join("requirements.txt");
    let folder = install_once(&python, &requirements, |folder| {
        checked(Command::new(&python).args(["-m", "venv"]).arg(folder))?;
        checked(
            Command::new(folder.join("bin/python"))
                .args(["-m", "pip", "install", "--no-deps", "--requirement"])
                .arg(&requirements),
        )?;
        Ok(())
    })?;
    Ok(folder.join("bin/python"))
}

/// Node, and a project's libraries.
pub struct Node {
    /// The `node` program.
    pub program: PathBuf,
    /// The folder that must be beside a script, as `node_modules`.
    pub modules: PathBuf,
}

/// A Node with the libraries of a folder's `package-lock.json`.
pub fn node_for(project: &Path) -> Result<Node> {
    let probe = "process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)";
    let with_npm =
        usable("node", &["-e", probe]).filter(|node| node.with_file_name("npm").exists());
    let program = match with_npm {
        Some(node) => node,
        None => exact_version("nodejs", "22")
            .context("there is no Node 20 or later that has npm")?
            .join("bin/node"),
    };
    let folder = install_once(&program, &project.join("package-lock.json"), |folder| {
        for name in ["package.json", "package-lock.json"] {
            std::fs::copy(project.join(name), folder.join(name))?;
        }
        // npm runs on the first Node on the PATH.
        let path = std::env::var_os("PATH").unwrap_or_default();
        let programs = program.parent().context("node has no folder")?;
        let folders = std::iter::once(programs.into()).chain(std::env::split_paths(&path));
        checked(
            Command::new(programs.join("npm"))
                .args(["ci", "--ignore-scripts", "--no-audit", "--no-fund"])
                .env("PATH", std::env::join_paths(folders)?)
                .current_dir(folder),
        )?;
        Ok(())
    })?;
    Ok(Node {
        program,
        modules: folder.join("node_modules"),
    })
}

/// The system's program, if it succeeds with these arguments.
fn usable(program: &str, arguments: &[&str]) -> Option<PathBuf> {
    on_path(program).filter(|path| checked(Command::new(path).args(arguments)).is_ok())
}

/// Fills a folder, unless that was done before for this lock file and this version of the interpreter.
fn install_once(
    interpreter: &Path,
    lock_file: &Path,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    ensure_allowed(&lock_file.display().to_string())?;
    let mut hasher = DefaultHasher::new();
    interpreter.hash(&mut hasher);
    checked(Command::new(interpreter).arg("--version"))?.hash(&mut hasher);
    std::fs::read(lock_file)?.hash(&mut hasher);
    let folder = cache()?.join(format!("libraries-{:016x}", hasher.finish()));

    let lock = File::create(folder.with_extension("lock"))?;
    lock.lock()?;
    let complete = folder.join("complete");
    if !complete.exists() {
        eprintln!("Installing the libraries of {}", lock_file.display());
        if folder.exists() {
            std::fs::remove_dir_all(&folder)?;
        }
        std::fs::create_dir(&folder)?;
        install(&folder)?;
        File::create(&complete)?;
    }
    Ok(folder)
}
