//! What the kernel knows of this process.

/// The bytes of address space that map files with `name` in theirs.
pub fn mapped(name: &str) -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let length = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    maps.lines().filter(|line| line.contains(name)).map(length).sum()
}
