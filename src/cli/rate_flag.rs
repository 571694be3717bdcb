//! A flag that takes a rate: a number with its unit, or a bare one in the unit that the flag is named for.

use std::ops::RangeInclusive;

use crate::spec::input::InputError;

const PREFIXES: [(&str, f64); 7] = [
    ("mi", (1u64 << 20) as f64),
    ("gi", (1u64 << 30) as f64),
    ("ti", (1u64 << 40) as f64),
    ("m", 1e6),
    ("g", 1e9),
    ("t", 1e12),
    ("p", 1e15),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateFlag {
    /// In the flag's own unit.
    pub value: f64,
    is_bare: bool,
}

impl RateFlag {
    pub fn gbps(text: &str) -> Result<Self, String> {
        Self::parse(text, 1e9, bytes_in, "GB/s, or one with its unit, such as 400Gb/s or 50GB/s")
    }

    /// NICs are sold in bits, and every other rate here is in bytes. So neither can be the default.
    pub fn nic(text: &str) -> Result<Self, String> {
        let rate @ Self { value, is_bare } = Self::gbps(text)?;
        let both =
            format!("give its unit: {value}Gb/s is {} GB/s, and {value}GB/s is {} Gb/s", value / 8.0, value * 8.0);
        if is_bare { Err(both) } else { Ok(rate) }
    }

    pub fn tbps(text: &str) -> Result<Self, String> {
        Self::parse(text, 1e12, bytes_in, "TB/s, or one with its unit, such as 4800GB/s")
    }

    pub fn tflops(text: &str) -> Result<Self, String> {
        Self::parse(text, 1e12, flop_in, "TFLOP/s, or one with its unit, such as 4.5PFLOP/s")
    }

    /// `base` reads what follows the unit's prefix, and is also given the whole unit.
    fn parse(text: &str, own: f64, base: fn(&str, &str) -> Option<f64>, wanted: &str) -> Result<Self, String> {
        let number = text.trim().trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == '/');
        let unit = &text.trim()[number.len()..];
        let with_prefix = |(prefix, scale): (&str, f64)| {
            let (start, rest) = unit.split_at_checked(prefix.len())?;
            Some(scale * base(rest, unit).filter(|_| start.eq_ignore_ascii_case(prefix))? / own)
        };
        let factor = if unit.is_empty() { Some(1.0) } else { PREFIXES.into_iter().find_map(with_prefix) };
        let value = number.trim().parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
        let value = value.filter(|value| (1e-3..=1e7).contains(value));
        let rate = value.map(|value| Self { value, is_bare: unit.is_empty() });
        rate.ok_or_else(|| format!("give a plain number from 0.001 to 10000000 in {wanted}"))
    }

    /// A number that came without a unit and lies outside `plausible` was probably meant in another `unit`.
    pub fn within(self, plausible: RangeInclusive<f64>, flag: &str, unit: &str, fix: &str) -> Result<f64, InputError> {
        let number = self.value;
        if self.is_bare && !plausible.contains(&number) {
            return Err(InputError(format!(
                "{flag} {number} would be {number} {unit}, which is implausible. {fix}. If you mean it, write {number}{unit}"
            )));
        }
        Ok(number)
    }
}

/// Only letter case tells `Gb/s` from `GB/s`, so `gb/s` is neither.
fn bytes_in(base: &str, unit: &str) -> Option<f64> {
    match base.strip_suffix("/s").or(base.strip_suffix("ps")).unwrap_or(base) {
        "B" | "byte" | "Byte" => Some(1.0),
        "bit" | "Bit" => Some(0.125),
        "b" => unit.starts_with(char::is_uppercase).then_some(0.125),
        _ => None,
    }
}

fn flop_in(base: &str, _: &str) -> Option<f64> {
    ["flop/s", "flops"].contains(&base.to_lowercase().as_str()).then_some(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_converted_or_refused() {
        for text in ["50", "5e1", "50GB/s", " 50 GBps", "400Gb/s", "400Gbps", "400gbit/s", "0.4Tb/s", "50000MB/s"] {
            assert!((RateFlag::gbps(text).unwrap().value - 50.0).abs() < 1e-9, "{text}");
        }
        assert_eq!(RateFlag::gbps("1GiB/s").unwrap().value, 1.073_741_824);
        assert_eq!(RateFlag::tbps("4000GB/s").unwrap().value, 4.0);
        assert_eq!(RateFlag::tflops("4.5PFLOP/s").unwrap().value, 4500.0);
        for text in ["", "GB/s", "400gb/s", "400gbps", "400G", "50TFLOP/s", "-1GB/s", "inf", "nan", "5µB/s", "1e9TB/s"]
        {
            assert!(RateFlag::gbps(text).is_err(), "{text}");
        }
    }
}
