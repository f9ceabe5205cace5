//! The archive that a node fetches from S3 as it boots.

use clm_core::nullable::or_default;
use clm_core::yaml;
use serde::Deserialize;
use serde_saphyr::Spanned;
use sha2::{Digest, Sha512};

use crate::functions::decode_base64;

#[derive(Clone, PartialEq)]
pub struct NodeFile {
    pub path: String,
    pub data: Vec<u8>,
    pub mode: u32,
    pub encrypted: bool,
}

#[derive(Clone, PartialEq)]
pub struct NodeFiles {
    /// In the bucket. It names the content, so an object that is there needs no upload.
    pub key: String,
    pub files: Vec<NodeFile>,
    /// For the files that are `encrypted`.
    pub kms_key: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Listed {
    #[serde(deserialize_with = "or_default")]
    files: Vec<Spanned<ListedFile>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ListedFile {
    path: String,
    #[serde(deserialize_with = "or_default")]
    data: String,
    permissions: u32,
    encrypted: bool,
}

impl NodeFiles {
    pub fn key(local_id: &str, kind: &str, rendered: &[u8]) -> String {
        format!("{local_id}/{kind}/{}.userdata", hex::encode(Sha512::digest(rendered)))
    }

    /// With `is_provisional`, data may hold the placeholder of a stack output, and is then left empty.
    pub fn parse(text: &str, is_provisional: bool) -> Result<Vec<NodeFile>, yaml::Error> {
        let read = |listed: Spanned<ListedFile>| {
            let ListedFile { path, data, permissions, encrypted } = listed.value;
            let fault = |message| yaml::Error::at(listed.referenced.line() as usize, message);
            let data = match decode_base64(data.as_bytes()) {
                Ok(data) => data,
                Err(_) if is_provisional => Vec::new(),
                Err(_) => return Err(fault(format!("the data of {path} is not base64"))),
            };
            if path.is_empty() {
                Err(fault("a file needs a path".to_owned()))
            } else {
                Ok(NodeFile { path, data, mode: permissions, encrypted })
            }
        };
        yaml::single::<Listed>(text)?.files.into_iter().map(read).collect()
    }

    /// A gzipped tar. The data of an encrypted file must be its ciphertext by now.
    pub fn pack(files: &[NodeFile]) -> std::io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default()));
        for file in files {
            let path = format!("{}{}", file.path, if file.encrypted { ".enc" } else { "" });
            let mut header = tar::Header::new_ustar();
            // Nodes expect the absolute paths that the library's own setter refuses.
            let name = &mut header.as_old_mut().name;
            let fitting = path.len().min(name.len());
            name[..fitting].copy_from_slice(&path.as_bytes()[..fitting]);
            if fitting < path.len() {
                archive.append_pax_extensions([("path", path.as_bytes())])?;
            }
            header.set_entry_type(tar::EntryType::Regular);
            header.set_size(file.data.len() as u64);
            header.set_mode(file.mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            header.set_cksum();
            archive.append(&header, file.data.as_slice())?;
        }
        archive.into_inner()?.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_modes_arrive_as_written() {
        let long = format!("/etc/{}", "x".repeat(200));
        let text = format!(
            "files:\n- {{path: /etc/key, data: aGk=, permissions: 0400, encrypted: true}}\n- {{path: {long}, data: '', permissions: 420}}"
        );
        let packed = NodeFiles::pack(&NodeFiles::parse(&text, false).unwrap()).unwrap();
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(packed.as_slice()));
        let entries = archive.entries().unwrap().map(Result::unwrap);
        let found: Vec<_> = entries
            .map(|entry| (entry.path().unwrap().display().to_string(), entry.header().mode().unwrap(), entry.size()))
            .collect();
        assert_eq!(found, [("/etc/key.enc".to_owned(), 0o400, 2), (long, 0o644, 0)]);
    }
}
