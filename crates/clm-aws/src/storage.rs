//! S3 and KMS.

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_s3::types::CreateBucketConfiguration;
use clm_core::secret::Secret;
use clm_engine::ports::{Error, Result, Storage};

use crate::account::Account;
use crate::errors::Fault;

fn s3(config: &SdkConfig) -> aws_sdk_s3::Client {
    aws_sdk_s3::Client::from_conf(
        aws_sdk_s3::config::Builder::from(config).force_path_style(config.endpoint_url().is_some()).build(),
    )
}

/// Anyone can take a bucket's name. Every request names the owner, so that no node file goes to a stranger.
#[async_trait]
impl Storage for Account {
    async fn ensure_bucket(&self, bucket: &str) -> Result<()> {
        match s3(&self.writing).head_bucket().bucket(bucket).expected_bucket_owner(&self.id).send().await {
            Err(error) if error.as_service_error().is_some_and(|error| error.is_not_found()) => {}
            found => return found.map(drop).map_err(Fault::into_error),
        }
        // S3 refuses to be told of its default region.
        let place = (self.region != "us-east-1")
            .then(|| CreateBucketConfiguration::builder().location_constraint(self.region.as_str().into()).build());
        match s3(&self.writing).create_bucket().bucket(bucket).set_create_bucket_configuration(place).send().await {
            Err(error) if !error.is("BucketAlreadyOwnedByYou") => Err(error.into_error()),
            _ => Ok(()),
        }
    }

    async fn has_object(&self, bucket: &str, key: &str) -> Result<bool> {
        match s3(&self.reading).head_object().bucket(bucket).key(key).expected_bucket_owner(&self.id).send().await {
            Ok(_) => Ok(true),
            Err(error) if error.raw_response().is_some_and(|answer| answer.status().as_u16() == 404) => Ok(false),
            Err(error) => Err(error.into_error()),
        }
    }

    async fn put_object(&self, bucket: &str, key: &str, bytes: &[u8]) -> Result<()> {
        let request = s3(&self.writing)
            .put_object()
            .bucket(bucket)
            .key(key)
            .expected_bucket_owner(&self.id)
            .body(bytes.to_vec().into());
        request.send().await.map(drop).map_err(Fault::into_error)
    }

    async fn encrypt(&self, key: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        let answer =
            aws_sdk_kms::Client::new(&self.reading).encrypt().key_id(key).plaintext(bytes.to_vec().into()).send().await;
        Ok(answer
            .map_err(Fault::into_error)?
            .ciphertext_blob
            .ok_or(Error::transient("the answer has no ciphertext"))?
            .into_inner())
    }

    async fn decrypt(&self, ciphertext: &[u8]) -> Result<Secret> {
        let answer =
            aws_sdk_kms::Client::new(&self.own).decrypt().ciphertext_blob(ciphertext.to_vec().into()).send().await;
        let plain =
            answer.map_err(Fault::into_error)?.plaintext.ok_or(Error::transient("the answer has no plaintext"))?;
        String::from_utf8(plain.into_inner())
            .map(Secret::from)
            .map_err(|_| Error::permanent("the plaintext is not UTF-8; encode it in base64 first"))
    }
}
