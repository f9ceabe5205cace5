//! User data as a launch template carries it: gzipped, in base64.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};

/// What EC2 accepts, before base64.
pub const LIMIT: usize = 16_384;
/// Text that is far too large is not compressed to its end.
const PIECE: usize = 512 << 10;
/// How the base64 of any gzip stream begins.
const GZIP_START: &str = "H4sI";

#[derive(Clone, PartialEq)]
pub struct UserData {
    pub text: Vec<u8>,
    pub encoded: String,
}

impl UserData {
    pub fn new(text: &[u8]) -> Result<Self, String> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        let too_large =
            |size| format!("it is {size} bytes when compressed, and EC2 takes {LIMIT}; move content to files.yaml");
        for piece in text.chunks(PIECE) {
            if encoder.get_ref().len() > LIMIT {
                return Err(too_large(format!("more than {}", encoder.get_ref().len())));
            }
            encoder.write_all(piece).map_err(|error| error.to_string())?;
        }
        let packed = encoder.finish().map_err(|error| error.to_string())?;
        if packed.len() > LIMIT {
            return Err(too_large(packed.len().to_string()));
        }
        Ok(Self { text: text.to_vec(), encoded: BASE64_STANDARD.encode(packed) })
    }

    /// The same text as a deployed template has it. Compressors differ, and different bytes would replace every node.
    pub fn as_deployed_in<'a>(&self, template: &'a str) -> Option<&'a str> {
        let words = template.split(|c: char| !c.is_ascii_alphanumeric() && !"+/=".contains(c));
        words.filter(|word| word.starts_with(GZIP_START)).find(|word| {
            let packed = BASE64_STANDARD.decode(word).unwrap_or_default();
            let mut text = Vec::new();
            let mut decoder = flate2::read::GzDecoder::new(packed.as_slice()).take(self.text.len() as u64 + 1);
            decoder.read_to_end(&mut text).is_ok() && text == self.text
        })
    }
}
