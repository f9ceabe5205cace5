//! One machine's management controller, through `ipmitool`.

use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;

use clm_core::Strings;

use super::rack::Slot;

pub struct Bmc {
    id: String,
    arguments: Vec<OsString>,
    boot_options: &'static [&'static str],
}

impl Bmc {
    /// ipmitool reads the password from its file, so that it is on no command line and in no environment.
    pub fn new(slot: &Slot, items: &Strings, credentials: &Path) -> Result<Self, String> {
        let item = |key: &str| items.get(key).map(|value| value.trim()).filter(|value| !value.is_empty());
        let password =
            [slot.id.as_str(), "default"].map(|name| credentials.join(name)).into_iter().find(|path| path.is_file());
        let password = password.ok_or(format!("{} has no file named {} or default", credentials.display(), slot.id))?;
        let port = slot.port.to_string();
        let user = item("ipmi_user").unwrap_or("admin");
        let mut words = vec!["-I", "lanplus", "-N", "2", "-R", "2", "-H", &slot.host, "-p", &port, "-U", user];
        match item("ipmi_cipher_suite") {
            Some(suite) if suite.parse::<u8>().is_ok_and(|suite| suite > 0) => words.extend(["-C", suite]),
            Some(suite) => {
                return Err(format!("the config item ipmi_cipher_suite is {suite:?}, and not a number above 0"));
            }
            None => {}
        }
        let boot_options: &[&str] = match item("ipmi_boot_mode").unwrap_or("uefi") {
            "uefi" => &["options=efiboot"],
            "legacy" => &[],
            other => return Err(format!("the config item ipmi_boot_mode is {other:?}, and must be uefi or legacy")),
        };
        let arguments = words.into_iter().chain(["-f"]).map(OsString::from).chain([password.into()]).collect();
        Ok(Self { id: slot.id.clone(), arguments, boot_options })
    }

    /// ipmitool ends with 0 after some failures, so its words are what counts.
    async fn run(&self, words: &[&str], success: &str) -> Result<String, String> {
        let mut command = tokio::process::Command::new("ipmitool");
        command.args(&self.arguments).args(words).stdin(Stdio::null()).kill_on_drop(true);
        let output = command.output().await.map_err(|error| format!("cannot run ipmitool: {error}; install it"))?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).trim().to_owned());
        if output.status.success() && stdout.contains(success) {
            return Ok(stdout);
        }
        Err(format!("`{}` failed on {}: {}", words.join(" "), self.id, stderr.lines().last().unwrap_or(&stdout)))
    }

    pub async fn is_on(&self) -> Result<bool, String> {
        Ok(!self.run(&["chassis", "power", "status"], "Chassis Power is").await?.ends_with("off"))
    }

    /// The system's GUID in hex, with its bytes as they come. It is empty if the controller has none to give.
    pub async fn uuid(&self) -> String {
        let bytes = self.run(&["raw", "0x06", "0x37"], "").await.unwrap_or_default();
        Some(bytes.split_whitespace().collect::<String>()).filter(|hex| hex.len() == 32).unwrap_or_default()
    }

    /// For the next boot only. A controller may refuse to cycle a machine that is off.
    pub async fn boot_from_network(&self, is_on: bool) -> Result<(), String> {
        self.run(&[&["chassis", "bootdev", "pxe"], self.boot_options].concat(), "Set Boot Device to pxe").await?;
        self.run(&["chassis", "power", if is_on { "cycle" } else { "on" }], "Chassis Power Control").await.map(drop)
    }

    pub async fn power_off(&self) -> Result<(), String> {
        self.run(&["chassis", "power", "off"], "Chassis Power Control").await.map(drop)
    }
}
