//! Rare verbs and escapes, which Go's recorded cases lack.

use gotemplate::{NoFunctions, Template, Value};

#[test]
fn they_give_what_go_gives() {
    let rows: [(&str, &[u8]); 7] = [
        (r#"printf "%#q" "a b+/~é""#, "`a b+/~é`".as_bytes()),
        (r#"printf "%#q" "a\nb""#, br#""a\nb""#),
        (r#"printf "%#U %#U" 65 10"#, b"U+0041 'A' U+000A"),
        (r#"printf "[%.0x][%#.0x][%2.0d]" 0 0 0"#, b"[][][  ]"),
        (r#"printf "% #X" "\x01\xab""#, b"0X01 0XAB"),
        (r#"js "\xff\xc3 <\x80""#, b"\xff\xc3 \\u003C\x80"),
        (r#"urlquery "\x0a é""#, b"%0A+%C3%A9"),
    ];
    for (call, expected) in rows {
        let template = Template::parse(&format!("{{{{{call}}}}}"), &NoFunctions).unwrap();
        assert_eq!(template.render(&Value::Nil, &NoFunctions).unwrap(), expected, "{call}");
    }
}
