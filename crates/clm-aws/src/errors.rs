//! Sorts the SDK's errors into the engine's kinds.

use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use clm_engine::ports::{Code, Error, Kind};

/// Throttling comes with status 400 from some services and 503 from others, so only the code tells.
const PASSING: [&str; 14] = [
    "PriorRequestNotComplete",
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "TooManyRequestsException",
    "SlowDown",
    "ExpiredToken",
    "ExpiredTokenException",
    "RequestExpired",
    "ResourceContention",
    "ResourceInUse",
    "ScalingActivityInProgress",
    "OperationAborted",
];
/// Something still uses what was to be deleted, or EKS is still busy with another update.
const IN_USE: [&str; 4] =
    ["DependencyViolation", "VolumeInUse", "InvalidNetworkInterface.InUse", "ResourceInUseException"];
const FORBIDDEN: [&str; 3] = ["AccessDenied", "AccessDeniedException", "UnauthorizedOperation"];
const LONGEST_MESSAGE: usize = 600;

/// For a change where these codes mean that it has been made, or need not be.
pub fn done_if<T, E: Fault>(codes: &[&str], result: Result<T, E>) -> Result<(), Error> {
    match result {
        Err(error) if !codes.iter().any(|code| error.is(code)) => Err(error.into_error()),
        _ => Ok(()),
    }
}

pub trait Fault {
    fn is(&self, code: &str) -> bool;
    /// Several outcomes share the code `ValidationError`, and differ only in their words.
    fn says(&self, words: &str) -> bool;
    fn into_error(self) -> Error;
}

impl<E: ProvideErrorMetadata + std::error::Error + 'static> Fault for SdkError<E, HttpResponse> {
    fn is(&self, code: &str) -> bool {
        self.code() == Some(code)
    }

    fn says(&self, words: &str) -> bool {
        self.is("ValidationError") && self.message().is_some_and(|message| message.contains(words))
    }

    fn into_error(self) -> Error {
        let SdkError::ServiceError(answer) = &self else {
            let error = Error::chain(Kind::Unknown, &self);
            let lasts = ["AccessDenied", "no credentials found", "no providers in chain"]
                .iter()
                .any(|words| error.message.contains(words));
            return Error {
                kind: if lasts || matches!(self, SdkError::ConstructionFailure(_)) {
                    Kind::Permanent
                } else {
                    Kind::Unknown
                },
                ..error
            };
        };
        let status = answer.raw().status();
        let kind = match self.code() {
            Some(code) if PASSING.contains(&code) => Kind::Transient,
            Some(code) if IN_USE.contains(&code) => Kind::Conflict,
            _ if status.is_server_error() => Kind::Unknown,
            _ if self.says("_IN_PROGRESS state") => Kind::Conflict,
            _ => Kind::Permanent,
        };
        // A complaint about a template can quote the whole of it.
        let message = self.message().unwrap_or_default();
        let message = message
            .rsplit_once("' at 'templateBody'")
            .map_or(message.to_owned(), |(_, rest)| format!("the template{rest}"));
        let code = self.code().map_or(format!("HTTP {}", status.as_u16()), str::to_owned);
        let error = Error::new(kind, format!("{code}: {}", &message[..message.floor_char_boundary(LONGEST_MESSAGE)]));
        if FORBIDDEN.contains(&code.as_str()) { Error { code: Code::Forbidden, ..error } } else { error }
    }
}
