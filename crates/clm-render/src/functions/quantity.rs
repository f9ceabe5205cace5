//! Kubernetes quantities, printed in their canonical form.

use std::fmt;
use std::str::FromStr;

use gotemplate::{Value, exactly};

use super::{Function, Outcome};

const ONE: i128 = 1_000_000_000;
const MILLI: i128 = 1_000_000;
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

impl Quantity {
    pub fn bytes(count: i64) -> Self {
        Self { nanos: i128::from(count) * ONE, notation: Notation::Binary }
    }

    pub fn millis(self) -> i64 {
        self.count(MILLI).try_into().unwrap_or(i64::MAX)
    }

    /// In `unit`s, rounded away from zero.
    fn count(self, unit: i128) -> i128 {
        self.nanos.signum() * self.nanos.unsigned_abs().div_ceil(unit.unsigned_abs()) as i128
    }
}

impl FromStr for Quantity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
            let (number, suffix) =
                unsigned.split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
            let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
            let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
            let (notation, factor, exponent) = match (position(&DECIMAL), position(&BINARY)) {
                (Some(at), _) => (Notation::Decimal, 1, 3 * at as i64),
                (None, Some(at)) => (Notation::Binary, 1u128 << (10 * at), 9),
                _ => (Notation::Exponent, 1, i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?) + 9),
            };
            let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(factor)?;
            let shift = exponent - fraction.len() as i64;
            let power = u32::try_from(shift.abs()).ok().and_then(|shift| 10u128.checked_pow(shift));
            let nanos =
                if shift < 0 { digits.div_ceil(power.unwrap_or(u128::MAX)) } else { digits.checked_mul(power?)? };
            let nanos = i128::try_from(nanos).ok().filter(|nanos| *nanos < 10i128.pow(30))?;
            Some(Self { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
        };
        read().ok_or_else(|| format!("{text:?} is not a quantity such as 250m or 2Gi"))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reduce = |mut number: i128, base: i128, most: usize| {
            let mut steps = 0;
            while number % base == 0 && steps + 1 < most {
                number /= base;
                steps += 1;
            }
            (number, steps)
        };
        if self.nanos == 0 {
            return f.write_str("0");
        }
        if self.notation == Notation::Binary && self.nanos % ONE == 0 && self.nanos.abs() >= 1024 * ONE {
            let (number, steps) = reduce(self.nanos / ONE, 1024, BINARY.len());
            return write!(f, "{number}{}", BINARY[steps]);
        }
        match reduce(self.nanos, 1000, DECIMAL.len()) {
            (number, steps) if self.notation == Notation::Exponent && steps != 3 => {
                write!(f, "{number}e{}", 3 * steps as i32 - 9)
            }
            (number, steps) => write!(f, "{number}{}", DECIMAL[steps]),
        }
    }
}

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "sumQuantities" => sum,
        "scaleQuantity" => scale,
        "kubernetesSizeToKiloBytes" => kilobytes,
        _ => return None,
    })
}

fn sum(args: &[Value]) -> Outcome {
    let mut total = Quantity::default();
    for arg in args {
        let added: Quantity = arg.as_str()?.parse()?;
        let notation = if total.nanos == 0 { added.notation } else { total.notation };
        total = Quantity { nanos: total.nanos.saturating_add(added.nanos), notation };
    }
    Ok(total.to_string().into())
}

/// The rounding of 32-bit floats is part of the result, and so of what existing nodes were launched with.
fn scale(args: &[Value]) -> Outcome {
    let [quantity, factor] = exactly(args)?;
    let quantity = quantity.as_str()?.parse::<Quantity>()?;
    let factor = factor.as_float()? as f32;
    if factor <= 0.0 {
        return Err("the factor must be above 0".into());
    }
    let unit = if quantity.notation == Notation::Decimal && quantity.count(ONE) < 1024 { MILLI } else { ONE };
    let scaled = (quantity.count(unit) as f32 * factor) as i64;
    Ok(Quantity { nanos: i128::from(scaled) * unit, ..quantity }.to_string().into())
}

fn kilobytes(args: &[Value]) -> Outcome {
    let [quantity, factor] = exactly(args)?;
    let quantity: Quantity = quantity.as_str()?.parse()?;
    if quantity.nanos % ONE != 0 {
        return Err(format!("{quantity} is not a whole number of bytes"));
    }
    Ok(format!("{}KB", (quantity.count(ONE) as f64 / 1024.0 * factor.as_float()?).ceil() as i64).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_read_prints_as_the_same_amount() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..50_000 {
            let text: String = (0..random.usize(1..9))
                .filter_map(|_| random.choice(b"0123456789.+-eEKMGimnk").map(|byte| char::from(*byte)))
                .collect();
            if let Ok(quantity) = text.parse::<Quantity>() {
                accepted += 1;
                assert_eq!(
                    quantity.to_string().parse::<Quantity>().map(|again| again.nanos),
                    Ok(quantity.nanos),
                    "{text}"
                );
            }
        }
        assert!(accepted > 5_000, "{accepted}");
    }
}
