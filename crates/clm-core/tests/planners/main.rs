//! Table tests for the planners. Each case gives a planner a snapshot, and lists what it must do in a few words.

mod builders;
mod drain;
mod fleet;
mod hosts;
mod machines;
mod node_group;
mod on_demand;
mod pool;

struct Case<Input> {
    description: &'static str,
    input: Input,
    expected: &'static [&'static str],
}

/// Runs every case before it fails, so that one run shows all the differences.
#[track_caller]
fn check<Input>(run: fn(&Input) -> Vec<String>, cases: &[Case<Input>]) {
    let mut failures = Vec::new();
    for Case { description, input, expected } in cases {
        let actual = run(input);
        if actual != *expected {
            failures.push(format!("{description}\n  expected: {expected:?}\n    actual: {actual:?}"));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
