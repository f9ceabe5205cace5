//! What git has said of a failure, without the secrets that an address can hold.

use clm_core::secret::{MASK, Redactor};

/// The login of an HTTP address, and the query of any.
fn secret_parts(url: &str) -> [Option<&str>; 2] {
    let (place, query) = url.split_once('?').map_or((url, None), |(place, query)| (place, Some(query)));
    let rest = place.split_once("://").filter(|(scheme, _)| !scheme.ends_with("ssh")).map(|(_, rest)| rest);
    let login = rest.and_then(|rest| rest.split('/').next()?.rsplit_once('@')).map(|(login, _)| login);
    [login, query]
}

/// `urls` are the addresses that it was given. A server may quote their secrets anywhere, and may redirect to others.
pub fn complaint(stderr: &str, urls: &[String]) -> String {
    let mut redactor = Redactor::default();
    for [login, query] in urls.iter().map(|url| secret_parts(url)) {
        // A login with no password is a token.
        for part in login.into_iter().flat_map(|login| login.split(':')) {
            redactor.learn(part);
            form_urlencoded::parse(part.as_bytes()).for_each(|(decoded, _)| redactor.learn(&decoded));
        }
        for (key, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            redactor.learn(if value.is_empty() { &key } else { &value });
        }
    }
    let hide = |word: &str| {
        let parts = secret_parts(word.trim_end_matches(['\'', ':'])).into_iter().flatten();
        let parts = parts.filter(|part| word.contains("://") && !part.is_empty());
        parts.fold(word.to_owned(), |word, part| {
            word.replace(&format!("//{part}@"), &format!("//{MASK}@")).replace(&format!("?{part}"), &format!("?{MASK}"))
        })
    };
    let words = stderr.lines().filter(|line| !line.is_empty()).take(3).flat_map(|line| line.split(' '));
    redactor.mask(&words.map(hide).collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_and_the_cause_stay_and_the_secrets_go() {
        let urls = ["https://example.org/a.git?token=hunter%2B2".to_owned()];
        for (said, shown) in [
            ("access 'https://example.org/a.git?t=x/': 503", "access 'https://example.org/a.git?<secret>': 503"),
            ("Password for 'https://tok@example.org': no", "Password for 'https://<secret>@example.org': no"),
            ("remote: hunter+2 has expired", "remote: <secret> has expired"),
            ("ssh://git@example.org/a.git: denied", "ssh://git@example.org/a.git: denied"),
        ] {
            assert_eq!(complaint(said, &urls), shown);
        }
    }
}
