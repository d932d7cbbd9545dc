//! What the client crate makes an application compile.

use std::{collections::BTreeSet, process::Command};

use postrider_testkit::{Result, install};

#[test]
fn a_producer_compiles_at_most_90_packages() -> Result<()> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .current_dir(install::repository())
        .args(["tree", "--frozen", "--package", "postrider-client"])
        .args(["--no-default-features", "--edges", "normal,build"])
        .args(["--prefix", "none", "--no-dedupe"]);
    let tree = install::checked(&mut cargo)?;
    let packages: BTreeSet<&str> = tree.lines().collect();
    assert!(tree.contains("tokio-postgres"), "{tree}");
    assert!(packages.len() <= 90, "{packages:#?}");
    Ok(())
}
