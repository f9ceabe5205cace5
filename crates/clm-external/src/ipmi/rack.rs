//! The config item `ipmi_machines`: a line of `ID POOL HOST[:PORT]` for each machine.

use clm_core::Strings;

const USUAL_PORT: u16 = 623;

#[derive(Debug, PartialEq)]
pub struct Slot {
    pub id: String,
    pub pool: String,
    pub host: String,
    pub port: u16,
}

/// It can be neither an option of ipmitool nor a path.
fn is_word(text: &str, others: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == ':' && others.contains(c))
        && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

fn slot(line: &str) -> Option<Slot> {
    let [id, pool, address] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (host, port) = match address.strip_prefix('[') {
        Some(rest) => rest.split_once(']').map(|(host, port)| (host, port.strip_prefix(':').unwrap_or(port)))?,
        None => address.split_once(':').unwrap_or((address, "")),
    };
    let port = if port.is_empty() { USUAL_PORT } else { port.parse().ok()? };
    let is_valid = is_word(id, ".-") && is_word(pool, "-") && is_word(host, ".-:");
    is_valid.then(|| Slot { id: id.to_owned(), pool: pool.to_owned(), host: host.to_lowercase(), port })
}

pub fn read(items: &Strings) -> Result<Vec<Slot>, String> {
    let text = items.get("ipmi_machines").ok_or("the config item ipmi_machines is missing")?;
    let mut slots = Vec::<Slot>::new();
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    for (at, line) in lines.enumerate().filter(|(_, line)| !line.is_empty()) {
        let place = format!("line {} of the config item ipmi_machines", at + 1);
        let new = slot(line).ok_or(format!("{place} is not ID POOL HOST[:PORT]"))?;
        // With one controller under two names, draining one node would cut the power of another.
        if let Some(old) = slots.iter().find(|old| old.id == new.id || (&old.host, old.port) == (&new.host, new.port)) {
            return Err(format!("{place} repeats the id or the address of machine {}", old.id));
        }
        slots.push(new);
    }
    Ok(slots)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(text: &str) -> Result<Vec<(String, u16)>, String> {
        let slots = read(&[("ipmi_machines".to_owned(), text.to_owned())].into())?;
        Ok(slots.into_iter().map(|slot| (slot.host, slot.port)).collect())
    }

    #[test]
    fn addresses_have_their_usual_forms() {
        let found = addresses("# rack 1\r\na p bmc-a\r\n\nb p 192.0.2.1:624 # spare\nc p [2001:db8::1]:625").unwrap();
        assert_eq!(found, [("bmc-a".to_owned(), 623), ("192.0.2.1".to_owned(), 624), ("2001:db8::1".to_owned(), 625)]);
    }

    #[test]
    fn no_line_becomes_an_option_a_path_or_a_second_name_of_a_machine() {
        for line in ["b p -P", "../b p h", "b p h:x", "b p", "b p h more", "a p other", "b p H:623"] {
            assert!(addresses(&format!("a p h\n{line}")).unwrap_err().starts_with("line 2 of"), "{line}");
        }
    }
}
