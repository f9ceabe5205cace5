//! Bounds that keep a runaway template from taking the process with it. Real templates stay far below them.

/// Nesting of blocks and parentheses in the source, and of lists and maps in a value.
pub const NESTING: usize = 64;

/// Nesting at run time, where `template` calls add to it. It has to fit a 2 MiB stack in a debug build.
pub const CALL_DEPTH: usize = 256;

/// Words, literals, delimiters and runs of text in the source.
pub const TOKENS: usize = 1_000_000;

/// Variables in scope at once. Each use of one searches them all.
pub const VARIABLES: usize = 1_000;

/// Actions, loop turns, operands and function calls in one rendering. Every 256 bytes of a name, or that a function
/// reads or returns, count as one. So do every 16 bytes of a string that it does more with than to copy or compare,
/// and every 4 items of a list that it returns.
pub const STEPS: usize = 2_000_000;

/// The size of the output, and of any one value.
pub const BYTES: usize = 32 << 20;
