//! Posts notices to a webhook. The field `text` is what Slack shows.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use clm_core::fleet::Notice;
use clm_engine::ports::{Error, Kind, Notifier, Result};

/// The file that holds the address, since that is a secret. It is read for each notice.
pub struct Webhook(pub PathBuf);

#[async_trait]
impl Notifier for Webhook {
    async fn notify(&self, notice: &Notice) -> Result<()> {
        let url = std::fs::read_to_string(&self.0)
            .map_err(|error| Error::permanent(format!("{}: {error}", self.0.display())))?;
        // Slack reads these three as markup, which could mention a whole channel.
        let notice = Notice {
            text: notice.text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
            ..notice.clone()
        };
        let send = async {
            reqwest::Client::builder()
                .timeout(Duration::from_secs(20))
                .build()?
                .post(url.trim())
                .json(&notice)
                .send()
                .await?
                .error_for_status()
        };
        send.await.map(drop).map_err(|error| {
            let lasts = error.is_builder()
                || error.status().is_some_and(|status| status.is_client_error() && status.as_u16() != 429);
            Error::chain(if lasts { Kind::Permanent } else { Kind::Transient }, &error.without_url())
        })
    }
}
