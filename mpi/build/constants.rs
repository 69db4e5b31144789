//! Turns the integers and handles that `mpi.h` defines into Rust constants.

use crate::handle_type;

pub fn generate(header: &str) -> String {
    let (mut code, mut classes) = (String::new(), String::new());
    for (name, value) in
        header.lines().filter_map(|line| line.strip_prefix("#define ")?.split_once(' '))
    {
        let Some((rust_type, value)) = translate(value) else { continue };
        code += &format!("/// As in `mpi.h`.\npub const {name}: {rust_type} = {value};\n");
        if name == "MPI_SUCCESS" || name.starts_with("MPI_ERR_") {
            classes += &format!("({name}, {name:?}),");
        }
    }
    code + &format!("pub(crate) const CLASS_NAMES: &[(c_int, &str)] = &[{classes}];\n")
}

fn translate(value: &str) -> Option<(String, String)> {
    if value.parse::<i32>().is_ok() {
        return Some(("c_int".into(), value.into()));
    }
    let (c_type, number) = value.strip_prefix("((")?.strip_suffix(')')?.split_once(')')?;
    let rust_type = if c_type.ends_with('*') { "Address".into() } else { handle_type(c_type)? };
    let value = format!("{rust_type}({number})");
    Some((rust_type, value))
}
