//! The Dockerfile's build context.

use anyhow::Result;
use clm_lab::checkout;
use clm_lab::programs::run;
use serde_json::Value;
use tokio::process::Command;

/// `.dockerignore` leaves out everything, and then names what it lets in. The context is made of links to those.
#[tokio::test]
async fn the_build_context_has_the_whole_workspace_and_the_files_that_it_includes() -> Result<()> {
    let rules = std::fs::read_to_string(checkout(".dockerignore"))?;
    assert_eq!(rules.lines().find(|line| !line.starts_with('#')), Some("*"));
    let context = tempfile::tempdir()?;
    let names: Vec<&str> = rules.lines().filter_map(|line| line.strip_prefix('!')).collect();
    for name in &names {
        std::os::unix::fs::symlink(checkout(name), context.path().join(name))?;
    }
    assert!(names.contains(&"Cargo.lock") && names.contains(&"LICENSE"));

    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&context).args(["metadata", "--offline", "--no-deps", "--format-version=1"]);
    let workspace: Value = serde_json::from_str(&run(&mut cargo, "").await?)?;
    let root = checkout("").canonicalize()?;
    let is_in_context = |path: &std::path::Path| {
        path.canonicalize().is_ok_and(|path| names.iter().any(|name| path.starts_with(root.join(name))))
    };
    for package in workspace["packages"].as_array().unwrap() {
        for target in package["targets"].as_array().unwrap() {
            assert!(is_in_context(target["src_path"].as_str().unwrap().as_ref()), "{target}");
        }
    }

    let inclusion = regex::Regex::new(r#"include_(?:str|bytes|dir)!\("([^"]+)"\)"#)?;
    for entry in
        walkdir::WalkDir::new(root.join("crates")).into_iter().filter_entry(|it| it.file_name() != "node_modules")
    {
        let file = entry?.into_path();
        if file.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let package = file.ancestors().find(|folder| folder.join("Cargo.toml").exists()).unwrap();
        for found in inclusion.captures_iter(&std::fs::read_to_string(&file)?) {
            let included = file.with_file_name(found[1].replace("$CARGO_MANIFEST_DIR", &package.to_string_lossy()));
            assert!(is_in_context(&included), "{} includes {}", file.display(), &found[1]);
        }
    }
    Ok(())
}
