//! Decrypts what SOPS has encrypted. The plain text stays in memory, and the task learns to mask it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use clm_core::cluster::Cluster;
use clm_render::sops::{self, Encrypted};
use clm_render::{Channel, FileSet, TreeEntry};

use crate::ports::Tools;
use crate::{Task, TaskError};

#[derive(Clone, Copy)]
pub struct Secrets<'a> {
    pub task: &'a Task,
    pub tools: &'a dyn Tools,
    /// Each secret gets a stand-in, so that no key is needed.
    pub is_masked: bool,
}

impl Secrets<'_> {
    async fn decrypt(&self, name: &str, file: &Encrypted) -> Result<String, TaskError> {
        if self.is_masked {
            return Ok(file.with_stand_ins());
        }
        let plain = self.task.run(format!("cannot decrypt {name}"), self.tools.decrypt(file)).await?;
        file.secrets(plain.expose()).iter().for_each(|secret| self.task.keep_secret(secret));
        Ok(plain.expose().to_owned())
    }

    /// True if any of them was encrypted.
    pub async fn decrypt_files(&self, files: &mut FileSet) -> Result<bool, TaskError> {
        let mut has_secrets = false;
        for (path, bytes) in files {
            if let Some(file) = Encrypted::recognise(path, bytes) {
                *bytes = self.decrypt(path, &file).await?.as_bytes().into();
                has_secrets = true;
            }
        }
        Ok(has_secrets)
    }

    /// The MAC covers a whole file, so a template is decrypted before it is rendered.
    pub async fn decrypt_templates(&self, mut channel: Channel) -> Result<Channel, TaskError> {
        for (_, tree) in &mut channel.0 {
            let encrypted = |path: &String| Some((path.clone(), Encrypted::recognise(path, tree.read(path).ok()??)?));
            let found: Vec<_> =
                tree.0.keys().filter(|path| sops::may_be_encrypted(path)).filter_map(encrypted).collect();
            for (path, file) in found {
                let template = file.template(&self.decrypt(&path, &file).await?);
                Arc::make_mut(tree).0.insert(path, TreeEntry::File(template.as_bytes().into()));
            }
        }
        Ok(channel)
    }

    /// Those of the cluster, and of its pools.
    pub async fn decrypt_items(&self, cluster: &mut Cluster) -> Result<(), TaskError> {
        let mut items: Vec<_> = cluster.config_items.iter_mut().collect();
        cluster.node_pools.iter_mut().for_each(|pool| items.extend(&mut pool.config_items));
        for (key, value) in items {
            if value.starts_with(sops::CIPHERTEXT) {
                let advice = format!("encrypt the item by itself, as {}BASE64", sops::ITEM_PREFIX);
                return Err(format!("config item {key} is a part of a file that SOPS has encrypted; {advice}").into());
            }
            // Otherwise it is YAML that begins with the key `sops`.
            let is_encoded = |rest: &&str| rest.starts_with(|c: char| !c.is_whitespace());
            let Some(encoded) = value.strip_prefix(sops::ITEM_PREFIX).filter(is_encoded) else { continue };
            let decoded = BASE64_STANDARD.decode(encoded.split_whitespace().collect::<String>()).unwrap_or_default();
            let file = Encrypted::recognise("", &decoded).ok_or_else(|| {
                format!("config item {key}: what follows {} is not the base64 of a SOPS file", sops::ITEM_PREFIX)
            })?;
            *value = self.decrypt(&format!("the config item {key}"), &file).await?;
        }
        Ok(())
    }
}
