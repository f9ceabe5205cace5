//! The functions that a channel's templates can call. `docs/templates.md` lists them.

mod keys;
mod network;
mod pool_groups;
mod quantity;
mod text;

pub use quantity::Quantity;

use std::cell::RefCell;
use std::collections::BTreeSet;

use gotemplate::{Functions, Value, exactly};

pub use text::decode_base64;

use crate::facts::{Facts, InstanceType, Lookup};
use crate::taint::Taint;

type Outcome = Result<Value, String>;
type Function = fn(&[Value]) -> Outcome;

fn pure(name: &str) -> Option<Function> {
    [text::find, network::find, quantity::find, keys::find, pool_groups::find].into_iter().find_map(|find| find(name))
}

fn one_text(args: &[Value]) -> Result<&str, String> {
    exactly::<1>(args)?[0].as_str()
}

/// Every function but `manifestHash`, which needs to know the file that calls it.
pub struct Library<'a> {
    facts: &'a Facts,
    /// The questions that the facts did not answer.
    pub(crate) asked: RefCell<BTreeSet<Lookup>>,
    pub(crate) taint: Taint,
}

impl<'a> Library<'a> {
    pub fn new(facts: &'a Facts) -> Self {
        Self { facts, asked: RefCell::default(), taint: Taint::new(&facts.secrets) }
    }

    fn ask(&self, lookup: Lookup) -> String {
        self.facts.unanswerable.get(&lookup).cloned().unwrap_or_else(|| {
            let message = format!("the facts do not have {lookup}");
            self.asked.borrow_mut().insert(lookup);
            message
        })
    }

    pub(crate) fn instance_type(&self, name: &str) -> Result<&'a InstanceType, String> {
        self.facts.instance_types.get(name).ok_or_else(|| self.ask(Lookup::InstanceType(name.to_owned())))
    }

    fn image(&self, args: &[Value]) -> Outcome {
        let [name, owner] = exactly(args)?;
        let name = name.as_str()?;
        let owner = owner.as_str()?;
        let id = self.facts.images.get(owner).and_then(|images| images.get(name));
        id.map(Value::from).ok_or_else(|| self.ask(Lookup::Image { owner: owner.to_owned(), name: name.to_owned() }))
    }
}

impl Functions for Library<'_> {
    fn has(&self, name: &str) -> bool {
        matches!(name, "amiID" | "instanceTypeCPUQuantity" | "instanceTypeMemoryQuantity" | "manifestHash")
            || pure(name).is_some()
    }

    fn call(&self, name: &str, args: &[Value]) -> Outcome {
        match name {
            "amiID" => self.image(args),
            "instanceTypeCPUQuantity" => Ok(self.instance_type(one_text(args)?)?.vcpu.to_string().into()),
            "instanceTypeMemoryQuantity" => {
                Ok(Quantity::bytes(self.instance_type(one_text(args)?)?.memory).to_string().into())
            }
            _ => pure(name).ok_or("only a component's manifests can call it")?(args),
        }
    }

    fn review(&self, name: &str, args: &[Value], result: Outcome) -> Outcome {
        self.taint.follow_call(name, args, result)
    }
}
