//! Runs other programs: the plugins of `docs/plugins.md`, and the tools that add-ons need.

pub mod ipmi;
mod program;
pub mod protocol;
mod tools;

pub use program::Plugins;
pub use tools::Programs;

/// A program of that name, beside this one or on the PATH.
fn find_program(file: &str) -> Option<std::path::PathBuf> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name(file));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).filter(|folder| folder.is_absolute()).map(|folder| folder.join(file));
    beside.into_iter().chain(on_path).find(|path| path.is_file())
}
