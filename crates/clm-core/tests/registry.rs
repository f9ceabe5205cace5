//! Registry files as people write them.

use clm_core::registry::parse_file;

const FILE: &str = "usual: &usual {provider: external, lifecycle_status: ready}
clusters:
  - <<: *usual
    id: one
    provider: external
    config_items: {cluster_update_blocked: x, own_item: 1.10}
    node_pools:
      - {name: a, profile: worker, max_size: 3, max_size: 4}
  - <<: *usual
    id: two
    node_pools:
      - {name: b, profile: worker, maxSize: 3}
";

#[test]
fn slips_draw_warnings_and_a_pool_without_a_maximum_is_a_fault_of_its_cluster_alone() {
    let utf16: Vec<u8> =
        format!("\u{feff}{}", FILE.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [FILE.as_bytes(), &utf16] {
        let listing = parse_file("f", bytes).unwrap();
        let expected = [
            "f:8: the key \"max_size\" is given twice, and only this one counts",
            "f:6: the config item \"cluster_update_blocked\" means nothing to clm; did you mean \"cluster_update_block\"?",
            "f:12: the key \"maxSize\" is ignored; did you mean \"max_size\"?",
        ];
        assert_eq!(listing.warnings, expected);
        let faults: Vec<_> = listing.entries.iter().map(|entry| entry.fault.as_deref()).collect();
        assert_eq!(faults, [None, Some("f:12: node pool \"b\": max_size is missing")]);
        assert_eq!(listing.entries[0].cluster.item("own_item"), Some("1.10"));
    }
}

#[test]
fn a_file_that_is_being_written_is_no_empty_fleet() {
    for text in ["", "# clusters\n", "clusters:", "clusters:\n  - {id: one, prov"] {
        assert!(parse_file("f", text.as_bytes()).is_err(), "{text:?}");
    }
}

#[test]
fn a_non_breaking_space_that_spoils_a_file_is_named_on_its_own_line() {
    let clean = "clusters:\n  - id: one\n    provider: kubernetes\n    channel: main\n    lifecycle_status: ready\n";
    for (typed, pasted, line) in [
        ("id: ", "id:\u{a0}", 2),
        ("provider: ", "provider:\u{a0}", 3),
        ("status: ", "status:\u{a0}", 5),
        ("- ", "-\u{a0}", 2),
    ] {
        let error = parse_file("f", clean.replace(typed, pasted).as_bytes()).unwrap_err();
        assert!(error.starts_with(&format!("f:{line}: there is a non-breaking space")), "{pasted:?}: {error}");
    }
}

#[test]
fn a_comma_in_braces_does_not_cut_a_selector_short_and_a_misspelt_waiver_is_named() {
    let read = |items: &str| {
        let text = format!(
            "clusters:\n- {{id: a, provider: kubernetes, lifecycle_status: ready, config_items: {{{items}}} }}\n"
        );
        clm_core::registry::parse_file("clusters.yaml", text.as_bytes()).unwrap()
    };
    for cut in ["node_selector: os=linux,pool=x", "node_selector: os=linux, gpu"] {
        assert!(read(cut).entries[0].fault.as_ref().unwrap().contains("quote a value that has a comma"), "{cut}");
    }
    assert_eq!(read("node_selector: 'os=linux,pool=x', empty: , none: null").entries[0].fault, None);
    let warnings = read("check_waivers: 'budget:a/b, eks_addon'").warnings;
    assert!(warnings.len() == 1 && warnings[0].contains("did you mean \"eks-addon\""), "{warnings:?}");
}
