//! Turns the header, as cbindgen writes it, into one line for each thing that it declares.

/// A field has its position, so the lines of a struct fix its layout. One that has no `struct_size`
/// cannot grow either, so it also has a line with the number of its fields.
pub fn declarations(header: &str) -> Vec<String> {
    let code = without_comments(header);
    let (directives, code): (Vec<_>, Vec<_>) = code.lines().partition(|it| it.starts_with('#'));
    let mut lines: Vec<String> = directives.into_iter().filter_map(constant).collect();
    let code = code.into_iter().filter(|line| !line.contains("extern \"C\""));
    let code = code.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");

    let mut statements = code.split_terminator(';').map(str::trim);
    while let Some(statement) = statements.next() {
        let Some((head, first)) = statement.split_once(" { ") else {
            let kind = if statement.starts_with("typedef ") { "" } else { "function " };
            lines.push(format!("{kind}{statement}"));
            continue;
        };
        let name = head.strip_prefix("typedef ").unwrap_or(head);
        let others = statements.by_ref().take_while(|it| !it.starts_with('}'));
        let fields: Vec<_> = [first].into_iter().chain(others).collect();
        lines.extend(fields.iter().enumerate().map(|(at, it)| format!("{name}, field {at}: {it}")));
        if first != "size_t struct_size" {
            lines.push(format!("{name} ends after field {}", fields.len() - 1));
        }
    }
    lines
}

/// The name in a line of [`declarations`], if that is a function's.
pub fn function_name(line: &str) -> Option<&str> {
    line.strip_prefix("function ")?.split_once('(')?.0.rsplit([' ', '*']).next()
}

fn constant(directive: &str) -> Option<String> {
    let (name, value) = directive.strip_prefix("#define ")?.split_once(' ')?;
    let may_grow = matches!(name, "SYMM_MEM_VERSION" | "SYMM_MEM_MAX_RANKS");
    (!may_grow).then(|| format!("constant {name} {value}"))
}

fn without_comments(header: &str) -> String {
    header.split("*/").map(|part| part.split("/*").next().unwrap()).collect()
}
