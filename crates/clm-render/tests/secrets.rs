//! Whatever a template does with a secret, what is shown of the result does not depend on it.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::sync::Arc;

use clm_core::cluster::Cluster;
use clm_core::difference;
use clm_render::{Channel, Facts, Input, Library, Tree, TreeEntry, render};
use gotemplate::Functions;

const BUILT_IN: &str = "and eq ge gt html index js le len lt ne not or print printf println slice urlquery";
/// `F` stands for the function.
const CALLS: [&str; 9] = [
    "F $s",
    r#"F $s ",""#,
    "F 2 $s",
    "F $s 1 12",
    r#"F "%q" $s"#,
    r#"F "%x" $s"#,
    r#"F (list $s "plain") ",""#,
    "F (base64 $s)",
    "F (urlquery $s)",
];
/// `V` stands for the action.
const PLACES: [&str; 7] = ["V", "'V'", r#""V""#, "pw=V;", "[V]", "|\n    V", ">\n    x\n    V"];
/// Each `W` stands for a word.
const SHAPES: [&str; 17] = [
    "W",
    "W\"W",
    "W #W",
    "W: W",
    "W,W",
    "W''W",
    r"W\tW",
    r"W\W",
    "W&<W>",
    "W\u{a0}é\tW",
    "W\n    W",
    "*W",
    "&W W",
    "!W W",
    "{W: W}",
    "W/+=%W",
    " W  W ",
];

/// What a plan and the errors would show.
fn shown(template: &str, secret: &str) -> String {
    let head = "{{ $s := .Cluster.ConfigItems.password }}\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: it}";
    let file = TreeEntry::File(format!("{head}\ndata:\n  key: {template}\n").as_bytes().into());
    let tree = Tree([("cluster/manifests/app/it.yaml".to_owned(), file)].into());
    let config_items = [("password".to_owned(), secret.to_owned())].into();
    let mut facts = Facts::default();
    facts.secrets.learn(secret);
    let rendering = render(&Input {
        channel: &Channel(vec![("main".to_owned(), Arc::new(tree))]),
        cluster: &Cluster { provider: "kubernetes".into(), config_items, ..Cluster::default() },
        account: &Arc::default(),
        facts: &facts,
        bucket: "",
        manage_etcd: false,
        provisional: false,
    });
    let mut redactor = facts.secrets.clone();
    rendering.findings.secrets.iter().for_each(|derived| redactor.learn(derived.expose()));
    let objects = rendering.components.iter().flat_map(|component| &component.objects);
    let fields: Vec<_> = objects.flat_map(|object| difference::of_new(object, |text| redactor.mask(text))).collect();
    let faults: Vec<_> = rendering.findings.faults.iter().map(|fault| redactor.mask(&fault.message)).collect();
    format!("{fields:?} {faults:?}")
}

fn assert_hidden(template: &str, shape: &str) {
    let secret = |words: [&str; 2]| shape.replacen('W', words[0], 1).replace('W', words[1]);
    let one = shown(template, &secret(["qhunter-two-go", "qcorrect-horse"]));
    assert_eq!(one, shown(template, &secret(["qopener-six-up", "qbattery-store"])), "{template} with {shape:?}");
}

#[test]
fn no_function_gives_a_secret_away() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/templates.md")).unwrap();
    let facts = Facts::default();
    let words = manual.split(|c: char| !c.is_ascii_alphanumeric());
    let own: BTreeSet<&str> = words.filter(|word| Library::new(&facts).has(word)).collect();
    assert!(own.len() > 35, "{own:?}");
    for function in own.into_iter().chain(BUILT_IN.split(' ')) {
        for call in CALLS {
            for shape in ["W,W", "W\"&\u{a0}W", "W #W"] {
                assert_hidden(&format!("{{{{ {} }}}}", call.replace('F', function)), shape);
            }
        }
    }
}

#[test]
fn nor_does_what_yaml_makes_of_it() {
    for place in PLACES {
        for shape in SHAPES {
            assert_hidden(&place.replace('V', "{{ $s }}"), shape);
        }
    }
    assert_eq!(shown("{{ $s }}", "0x1f2e3d"), shown("{{ $s }}", "0x4c5b6a"));
}

#[test]
fn the_text_around_it_stays() {
    let shown = shown(
        r#"|
{{ indent 4 (print "user: app\npassword: " $s) }}"#,
        "hunter2",
    );
    assert!(shown.contains("user: app") && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn pieces_that_are_too_short_to_mask_hide_all_that_the_template_adds() {
    for template in [r#"{{ join "" (split $s "") }}"#, r#"{{ range split $s "" }}{{ . }}_{{ end }}"#] {
        assert_hidden(template, "W");
        assert_hidden(&format!("plain\n  longer-key: pw={template}"), "W");
    }
}
