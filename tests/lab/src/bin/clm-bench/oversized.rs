//! Files that are past a limit, each made to be as dear to refuse as is known.

pub const MIB: usize = 1 << 20;
pub const REGISTRY: &str = "clusters.yaml";
pub const POLICY: &str = "policy.yaml";
const DEFAULTS: &str = "channel/cluster/config-defaults.yaml";
const STACK: &str = "channel/cluster/cf-manifests/a.yaml";
const USER_DATA: &str = "channel/cluster/node-pools/worker/userdata.yaml";
const CONFIG_MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";

/// Paths, and their texts.
pub type Files = Vec<(String, String)>;
/// A name, words that the refusal must have, and the files.
type Case = (&'static str, &'static str, fn() -> Files);

fn file(path: &str, text: String) -> Files {
    vec![(path.to_owned(), text)]
}

fn manifests(texts: impl IntoIterator<Item = String>) -> Files {
    texts.into_iter().enumerate().map(|(n, text)| (format!("channel/cluster/manifests/a/{n:05}.yaml"), text)).collect()
}

fn many(count: usize, piece: impl Fn(usize) -> String) -> String {
    (0..count).map(piece).collect()
}

/// No two config items have the same name.
fn fleet(clusters: usize, items: usize) -> String {
    let record = |cluster| {
        let items = many(items, |item| format!("drain_{cluster}_{item}: a, "));
        format!("- {{id: c{cluster}, config_items: {{{items}}}}}\n")
    };
    "clusters:\n".to_owned() + &many(clusters, record)
}

/// So many MiB once its aliases are expanded.
fn echoes(size: usize) -> String {
    format!("echo: &e {}\nechoes: [{}]\n", "x".repeat(MIB), "*e, ".repeat(size - 1))
}

/// Maps of one entry take the most memory for their values.
fn small_maps(values: usize) -> String {
    let chain = format!("- {}b{}\n", "{a: ".repeat(50), "}".repeat(50));
    format!("maps:\n{}", chain.repeat(values / 101))
}

/// Template text that prints so many MiB.
fn printing(size: usize) -> String {
    r#"{{$s := printf "%01000000d" 1}}{{range N}}{{$s}}{{end}}"#.replace('N', &(size * MIB / 1_000_000).to_string())
}

/// `$s` is a string of 16 MiB.
const LARGE: &str = r#"{{$s := "ab"}}{{range 23}}{{$s = print $s $s}}{{end}}"#;

/// Files that each make a call until they are out of steps.
fn endless(call: &str) -> Files {
    manifests(vec!["{{range 9000000}}{{$x := CALL}}{{end}}".replace("CALL", call); 10])
}

fn stack(name: &str) -> String {
    format!("Metadata: {{StackName: {name}}}\nResources: {{A: {{Type: b}}}}\n")
}

pub const CASES: &[Case] = &[
    ("registry size", "larger than 64 MiB", || file(REGISTRY, " ".repeat(65 * MIB))),
    ("file size", "larger than 16 MiB", || manifests([" ".repeat(17 * MIB)])),
    ("source size", "than 256 MiB", || manifests(vec![" ".repeat(16 * MIB); 17])),
    ("source entries", "more than 20000 files", || manifests(vec![String::new(); 20_001])),
    ("YAML nesting", "more than 100 deep", || {
        file(REGISTRY, fleet(45_000, 19) + "a: " + &"[".repeat(101) + &"]".repeat(101))
    }),
    ("YAML values, in the registry", "2000000 values", || file(REGISTRY, fleet(50_000, 19))),
    ("YAML values, in the policy", "200000 values", || file(POLICY, small_maps(2_100_000))),
    ("YAML values, in the defaults", "200000 values", || file(DEFAULTS, small_maps(990_000))),
    ("YAML text", "64 MiB, with aliases", || file(REGISTRY, fleet(45_000, 19) + &echoes(60))),
    ("YAML anchors", "100000 anchors", || {
        file(REGISTRY, small_maps(1_890_000) + &many(100_001, |n| format!("- &a{n} a\n")))
    }),
    ("YAML values within anchors", "the anchors hold too many", || {
        file(REGISTRY, fleet(45_000, 19).replacen("clusters:", "clusters: &all", 1))
    }),
    ("clusters", "100000 clusters", || file(REGISTRY, fleet(100_001, 7))),
    ("node pools", "500000 node pools", || {
        let pools = "  - {max_sze: 1}\n".repeat(500_001);
        file(REGISTRY, format!("clusters:\n- node_pools:\n{pools}"))
    }),
    ("unknown keys", "different unknown keys", || {
        file(REGISTRY, fleet(45_000, 19) + "- id: a\n" + &many(1001, |n| format!("  criticality_{n}: a\n")))
    }),
    ("stages", "1000 stages", || {
        file(POLICY, "stages:\n".to_owned() + &many(39_000, |n| format!("- {{name: s{n}, match: {{}}}}\n")))
    }),
    ("template output", "output is larger than 32 MiB", || manifests([printing(33)])),
    ("template value", "value is larger than 32 MiB", || manifests([format!("{LARGE}{{{{print $s $s $s}}}}")])),
    ("template tokens", "1000000 tokens", || manifests(["{{1}}".repeat(3_000_000)])),
    ("template variables", "1000 variables", || {
        let declare = |n: usize| format!("{{{{${}{n} := 1}}}}", "v".repeat(40));
        let uses = format!("{{{{${}999}}}}", "v".repeat(40)).repeat(300_000);
        manifests([many(999, |n| declare(n + 1)) + &uses + &declare(1000)])
    }),
    ("template steps, hashing", "2000000 steps", || {
        manifests([LARGE.to_owned() + "{{range 9000000}}{{$x := sha256 $s}}{{end}}"])
    }),
    ("template steps, long names", "2000000 steps", || {
        manifests(["{{$N := 1}}{{range 9000000}}{{$N = 2}}{{end}}".replace('N', &"n".repeat(7 * MIB))])
    }),
    ("template steps, lists", "2000000 steps", || {
        let keep = many(900, |n| format!(r#"{{{{$v{n} := split $a ""}}}}"#));
        manifests([r#"{{$a := indent 500000 "x"}}"#.to_owned() + &keep])
    }),
    ("template steps, strings", "2000000 steps", || {
        manifests([LARGE.to_owned() + &many(900, |n| format!("{{{{$v{n} := base64 $s}}}}"))])
    }),
    ("template nesting", "more than 64 deep", || manifests(["{{if 1}}".repeat(200_000)])),
    ("template recursion", "more than 256 deep", || {
        manifests([r#"{{define "a"}}{{template "a"}}{{end}}{{template "a"}}"#.to_owned()])
    }),
    ("channel output", "128 MiB of output", || manifests(vec![format!("{CONFIG_MAP}a: x{}", printing(30)); 5])),
    ("channel steps, hashing", "10000000 steps", || manifests(vec![LARGE.to_owned() + "{{$x := sha256 $s}}"; 10])),
    ("channel steps, escaping", "10000000 steps", || endless(r#"printf "%x" (indent 100000 "")"#)),
    ("channel steps, numbering", "10000000 steps", || endless(r#"indexedList "$" 1000"#)),
    ("channel steps, small calls", "10000000 steps", || endless(r#"printf "%v" 1.5"#)),
    ("channel steps, pools", "10000000 steps", || endless("zoneDistributedNodePoolGroups $.Cluster.NodePools")),
    ("channel values", "1000000 values", || manifests(vec![CONFIG_MAP.to_owned() + &small_maps(990_000); 2])),
    ("channel text", "128 MiB, with aliases", || {
        let texts = vec![format!("{CONFIG_MAP}a: x{}", printing(30)); 4];
        manifests([texts, vec![CONFIG_MAP.to_owned() + &small_maps(990_000)], vec![echoes(20)]].concat())
    }),
    ("stack size", "CloudFormation takes 1 MB", || file(STACK, stack("a") + &small_maps(990_000))),
    ("stack name", "up to 128 letters", || file(STACK, stack(&"a".repeat(129)))),
    ("user data", "EC2 takes 16384", || file(USER_DATA, "{{range 150000}}{{sha256 (print .)}}{{end}}".to_owned())),
];
