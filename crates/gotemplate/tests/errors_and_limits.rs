//! What Go's recorded cases do not cover: line numbers and limits. The recorded cases run in `clm-render`.

use gotemplate::{Error, NoFunctions, Template, Value};

fn render(source: &str) -> Result<Vec<u8>, Error> {
    Template::parse(source, &NoFunctions)?.render(&Value::string_map([("a", "x\ny")]), &NoFunctions)
}

#[test]
fn an_error_names_the_line_of_its_cause() {
    for (source, line, message) in [
        ("\n\n{{ .absent }}", 3, ".absent: the map has no key \"absent\""),
        ("\n{{ if true }}\n\n", 2, "this {{if}} has no {{end}}"),
        ("{{/*\n*/}}\n{{ nope }}", 3, "function \"nope\" is not defined"),
        ("{{ print 1\n | len 2 }}", 2, "len: takes 1 argument, got 2"),
        ("a\n{{- \"\" -}}\n\n{{ 1", 4, "unclosed action"),
    ] {
        let error = render(source).unwrap_err();
        assert_eq!((error.line, error.message.as_str()), (line, message), "{source}");
    }
}

#[test]
fn output_lines_trace_back_to_source_lines() {
    let template = Template::parse("one\n{{ if false }}\n\n{{ end -}}\n{{ .a }}\nlast", &NoFunctions).unwrap();
    let rendered = template.render_with_lines(&Value::string_map([("a", "x\ny")]), &NoFunctions).unwrap();
    assert_eq!(rendered.bytes, b"one\nx\ny\nlast");
    assert_eq!([1, 2, 3, 4].map(|line| rendered.source_line(line)), [1, 5, 5, 6]);
}

#[test]
fn runaway_templates_are_refused() {
    for (source, message) in [
        (r#"{{define "a"}}{{template "a"}}{{end}}{{template "a"}}"#.to_owned(), "nest more than"),
        ("{{range 9000000000}}{{end}}".to_owned(), "steps"),
        (r#"{{$s := "ab"}}{{range 64}}{{$s = print $s $s}}{{end}}"#.to_owned(), "larger than"),
        (r#"{{$s := printf "%1000000d" 1}}{{range 40}}{{$s}}{{end}}"#.to_owned(), "output is larger"),
        (format!("{{{{{}1{}}}}}", "(".repeat(5000), ")".repeat(5000)), "nested more than"),
        ("{{if 1}}".repeat(5000), "nested more than"),
        (r#"{{$s := printf "%1000000d" 1}}{{range 1000}}{{if eq $s $s}}{{end}}{{end}}"#.to_owned(), "steps"),
        (["{{range 1000}}{{if and ", "1 ".repeat(10_000).as_str(), "}}{{end}}{{end}}"].concat(), "steps"),
        ("{{1}}".repeat(400_000), "tokens"),
        ("{{$a := 1}}".repeat(1001), "variables"),
    ] {
        let error = render(&source).unwrap_err();
        assert!(error.message.contains(message), "{error}");
    }
}

#[test]
fn looking_into_a_large_value_is_cheap() {
    let source = r#"{{$s := printf "%1000000d" 1}}{{range 10000}}{{if and (len $s) (index $s 0)}}{{end}}{{end}}"#;
    assert_eq!(render(source).unwrap(), b"");
}

#[test]
fn escaping_a_string_costs_more_than_copying_it() {
    let with =
        |call: &str| render(&r#"{{$s := printf "%1000000d" 1}}{{range 50}}{{$x := F $s}}{{end}}"#.replace('F', call));
    assert_eq!(with("print").unwrap(), b"");
    for call in ["js", "urlquery", r#"printf "%x""#] {
        assert!(with(call).unwrap_err().message.contains("steps"), "{call}");
    }
}

#[test]
fn a_long_else_if_chain_is_not_nesting() {
    let source = format!("{{{{if 0}}}}{}{{{{else}}}}last{{{{end}}}}", "{{else if 0}}".repeat(1000));
    assert_eq!(render(&source).unwrap(), b"last");
}
