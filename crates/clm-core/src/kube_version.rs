//! A version of Kubernetes.

use std::fmt;
use std::str::FromStr;

use crate::Strings;

/// The config item that says which version is wanted.
pub const ITEM: &str = "kubernetes_version";

/// Such as `1.34`, `v1.34.3` or `v1.34.3+k3s1`. What follows the numbers is left out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KubeVersion {
    /// The major version is always 1.
    pub minor: u32,
    pub patch: Option<u32>,
}

impl KubeVersion {
    pub const fn of_minor(minor: u32) -> Self {
        Self { minor, patch: None }
    }

    /// `None` if the item is absent or empty.
    pub fn wanted_by(items: &Strings) -> Result<Option<Self>, String> {
        let text = items.get(ITEM).filter(|text| !text.trim().is_empty());
        text.map(|text| text.parse().map_err(|fault| format!("config item {ITEM}: {fault}"))).transpose()
    }

    /// With no patch version, any patch will do.
    pub fn is_met_by(self, actual: Self) -> bool {
        self.minor == actual.minor && self.patch.is_none_or(|patch| actual.patch == Some(patch))
    }
}

impl FromStr for KubeVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.trim().trim_start_matches('v').split(['-', '+', '_']).next().unwrap_or_default();
        let numbers: Result<Vec<u32>, _> = numbers.split('.').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[1, minor]) => Ok(Self { minor, patch: None }),
            Ok(&[1, minor, patch]) => Ok(Self { minor, patch: Some(patch) }),
            _ => Err(format!("{text:?} is no version of Kubernetes, such as 1.34 or 1.34.3")),
        }
    }
}

impl fmt::Display for KubeVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}", self.minor)?;
        self.patch.map_or(Ok(()), |patch| write!(f, ".{patch}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_distribution_s_spelling_is_read() {
        for text in ["1.34.3", "v1.34.3", " v1.34.3+k3s1\n", "v1.34.3-eks-113cf36", "v1.34.3_vmware.1"] {
            assert_eq!(text.parse(), Ok(KubeVersion { minor: 34, patch: Some(3) }), "{text}");
        }
        assert_eq!("1.30".parse(), Ok(KubeVersion::of_minor(30)));
        for text in ["", "latest", "1", "2.0", "1.x", "1,34", "1.34.3.1"] {
            assert!(text.parse::<KubeVersion>().is_err(), "{text}");
        }
    }
}
