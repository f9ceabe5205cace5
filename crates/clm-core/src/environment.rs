//! Tells production from the rest by a cluster's `environment`, as people spell it.

const PRODUCTION: [&str; 6] = ["production", "prod", "prd", "live", "productive", "pro"];
/// Before a word for production, each of these means that it is not production.
const NEGATIONS: [&str; 3] = ["non", "not", "pre"];
const TEST: &str = "acc acceptance alpha beta canary ci demo dev devel development e2e experimental int integration lab \
    local nonprod perf playground preprod preproduction preview qa sandbox sbx stage staging stg test testing tst uat";

/// Digits only number things: `prod2` and `eu1` are `prod` and `eu`.
fn words(environment: &str) -> Vec<String> {
    let words = environment.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(|word| word.trim_end_matches(|c: char| c.is_ascii_digit()).to_ascii_lowercase()).collect()
}

fn names_production(words: &[String]) -> bool {
    words.iter().any(|word| PRODUCTION.contains(&word.as_str()))
}

fn is_negated(words: &[String]) -> bool {
    words.windows(2).any(|pair| NEGATIONS.contains(&pair[0].as_str()) && names_production(&pair[1..]))
}

/// A name with words for both, such as `prod-canary`, is production: that errs towards going last.
pub fn is_production(environment: &str) -> bool {
    let words = words(environment);
    names_production(&words) && !is_negated(&words)
}

fn names_test(words: &[String]) -> bool {
    words.iter().any(|word| TEST.split_whitespace().any(|name| name == word))
}

/// From a cluster's name. One that says nothing is taken for production, and so goes last.
pub fn guess(name: &str) -> &'static str {
    let words = words(name);
    if (names_test(&words) || is_negated(&words)) && !is_production(name) { "test" } else { "production" }
}

/// For a name that is neither usual for production nor for a test environment.
pub fn warning(environment: &str) -> Option<String> {
    let words = words(environment);
    (!words.is_empty() && !names_test(&words) && !names_production(&words)).then(|| {
        format!(
            "the environment {environment:?} is no usual name, so without a policy it counts as test, and goes first"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_known_and_others_are_warned_of() {
        for name in ["production ", " Prod\t", "prd", "LIVE", "production-eu", "eu_prod", "prod2", "prod.canary"] {
            assert!(is_production(name) && warning(name).is_none(), "{name}");
        }
        for name in ["test", "staging-eu", "dev1", "e2e", "pre-prod", "non_production", "preprod", ""] {
            assert!(!is_production(name) && warning(name).is_none(), "{name}");
        }
        for name in ["porduction", "delivery", "customers"] {
            assert!(!is_production(name) && warning(name).is_some(), "{name}");
        }
    }
}
