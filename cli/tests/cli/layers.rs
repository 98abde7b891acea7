//! Which of the CLI's modules may use which.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{
    Attribute, Item, UseTree,
    visit::{self, Visit},
};

type Module = Vec<String>;
type Graph = BTreeMap<Module, BTreeSet<Module>>;

/// The paths that one file names, outside its tests.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn add_use(&mut self, mut path: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_use(path.clone(), tree)),
            UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.push(ident.to_string());
                self.0.push(path);
            }
            UseTree::Glob(_) => self.0.push(path),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if is_for_tests(&module.attrs) => {}
            Item::Use(import) => self.add_use(Vec::new(), &import.tree),
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test = |it: &Attribute| it.parse_args::<syn::Ident>().is_ok_and(|name| name == "test");
    attributes.iter().any(|it| it.path().is_ident("cfg") && is_test(it))
}

#[cfg(test)]
fn read(folder: &Path, module: &Module, files: &mut BTreeMap<Module, Paths>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = module.clone();
        module.extend((!["mod", "lib"].contains(&name)).then(|| name.to_owned()));
        if name == "tests" {
            continue;
        } else if path.is_dir() {
            read(&path, &module, files);
        } else {
            let file = syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap();
            files.entry(module).or_default().visit_file(&file);
        }
    }
}

/// From each file to the files that it uses.
fn imports() -> Graph {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Module::new(), &mut files);
    let resolve = |from: &Module, path: &[String]| {
        let mut module = from.clone();
        for step in path {
            match step.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                _ if files.contains_key(&[&module[..], std::slice::from_ref(step)].concat()) => {
                    module.push(step.clone())
                }
                _ => break,
            }
        }
        Some(module).filter(|module| module != from)
    };
    let used_by = |from, paths: &Paths| paths.0.iter().filter_map(|path| resolve(from, path)).collect();
    files.iter().map(|(from, paths)| (from.clone(), used_by(from, paths))).collect()
}

/// What is left once the modules that use nothing are taken away, again and again.
fn circles(mut graph: Graph) -> Vec<String> {
    while let Some(leaf) =
        graph.keys().find(|module| !graph[*module].iter().any(|used| graph.contains_key(used)))
    {
        graph.remove(&leaf.clone());
    }
    graph.keys().map(|module| module.join("::")).collect()
}

#[test]
fn only_the_root_uses_commands() {
    let is_command = |module: &Module| module.first().is_some_and(|top| top == "commands");
    let users = imports().into_iter().filter(|(from, used)| !is_command(from) && used.iter().any(is_command));
    assert_eq!(users.map(|(from, _)| from).collect::<Vec<_>>(), [Module::new()]);
}

#[test]
fn neither_files_nor_folders_import_each_other_in_a_circle() {
    let files = imports();
    let mut siblings = Graph::new();
    for (from, used) in &files {
        for to in used {
            if let Some(fork) = from.iter().zip(to).position(|(a, b)| a != b) {
                siblings.entry(from[..=fork].to_vec()).or_default().insert(to[..=fork].to_vec());
            }
        }
    }
    assert!(siblings[&vec!["commands".to_owned()]].contains(&vec!["views".to_owned()]));
    assert_eq!(circles(siblings), [""; 0]);
    assert_eq!(circles(files), [""; 0]);
}
