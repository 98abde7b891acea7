//! The shape of the source: which module may use which, and that no name of a type means two things.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{
    Attribute, Item, UseTree,
    visit::{self, Visit},
};

/// The crates that ship, and the simulated world.
const CRATES: [&str; 7] =
    ["cli", "shared/aws", "shared/cluster", "shared/core", "shared/engine", "shared/function", "shared/sim"];
/// Each may use only those before it.
const CORE_LAYERS: [&str; 10] =
    ["basics", "kubernetes", "aws", "pool", "policy", "record", "drain", "roll", "fleet", "retire"];

type Module = Vec<String>;
type Graph = BTreeMap<Module, BTreeSet<Module>>;

/// What one file has, outside its tests.
#[derive(Default)]
struct Source {
    uses: Vec<Vec<String>>,
    /// The paths of what it passes on with `pub use`.
    exports: Vec<Vec<String>>,
    types: Vec<String>,
}

fn paths_in(mut path: Vec<String>, tree: &UseTree) -> Vec<Vec<String>> {
    match tree {
        UseTree::Path(step) => {
            path.push(step.ident.to_string());
            paths_in(path, &step.tree)
        }
        UseTree::Group(group) => group.items.iter().flat_map(|tree| paths_in(path.clone(), tree)).collect(),
        UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
            path.push(ident.to_string());
            vec![path]
        }
        UseTree::Glob(_) => vec![path],
    }
}

impl Visit<'_> for Source {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(module) if is_for_tests(&module.attrs) => return,
            Item::Use(import) => {
                let is_export = !matches!(import.vis, syn::Visibility::Inherited);
                return if is_export { &mut self.exports } else { &mut self.uses }
                    .extend(paths_in(Vec::new(), &import.tree));
            }
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. }) => self.types.push(ident.to_string()),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.uses.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test = |it: &Attribute| it.parse_args::<syn::Ident>().is_ok_and(|name| name == "test");
    attributes.iter().any(|it| it.path().is_ident("cfg") && is_test(it))
}

#[cfg(test)]
fn read(folder: &Path, module: &Module, files: &mut BTreeMap<Module, Source>) {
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

fn sources(name: &str) -> BTreeMap<Module, Source> {
    let mut files = BTreeMap::new();
    read(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src"),
        &Module::new(),
        &mut files,
    );
    files
}

/// Returns the file that defines what this path names.
fn resolve(files: &BTreeMap<Module, Source>, from: &Module, path: &[String]) -> Module {
    let mut module = from.clone();
    for step in path {
        match step.as_str() {
            "crate" => module.clear(),
            "super" => drop(module.pop()),
            "self" => {}
            _ if files.contains_key(&[&module[..], std::slice::from_ref(step)].concat()) => {
                module.push(step.clone())
            }
            _ => {
                let export =
                    files[&module].exports.iter().find(|it| it.last() == Some(step) && module != *from);
                return export.map_or(module.clone(), |path| resolve(files, &module, path));
            }
        }
    }
    module
}

/// Returns, for each file and each folder, those beside it that it uses.
fn imports(name: &str) -> Graph {
    let (files, mut siblings) = (sources(name), Graph::new());
    for (from, source) in &files {
        for to in source.uses.iter().map(|path| resolve(&files, from, path)) {
            if let Some(fork) = from.iter().zip(&to).position(|(a, b)| a != b) {
                siblings.entry(from[..=fork].to_vec()).or_default().insert(to[..=fork].to_vec());
            }
        }
    }
    siblings
}

/// Returns the imports that lead back to where they began.
fn circles(graph: &Graph) -> Vec<String> {
    let leads_to = |start: &Module, goal: &Module| {
        let (mut seen, mut open) = (BTreeSet::new(), vec![start]);
        while let Some(module) = open.pop() {
            open.extend(graph.get(module).into_iter().flatten().filter(|used| seen.insert(*used)));
        }
        seen.contains(goal)
    };
    let imports = graph.iter().flat_map(|(from, used)| used.iter().map(move |to| (from, to)));
    let circular = imports.filter(|(from, to)| leads_to(to, from));
    circular.map(|(from, to)| format!("{} uses {}", from.join("::"), to.join("::"))).collect()
}

#[test]
fn only_the_root_of_the_cli_uses_commands() {
    let (imports, commands) = (imports("cli"), vec!["commands".to_owned()]);
    assert!(imports[&commands].contains(&vec!["views".to_owned()]));
    assert!(imports.values().all(|used| !used.contains(&commands)));
}

#[test]
fn the_core_is_its_layers_and_each_uses_only_those_before_it() {
    let rank = |module: &Module| CORE_LAYERS.iter().position(|layer| *layer == module[0]);
    assert!(sources("shared/core").keys().all(|module| module.is_empty() || rank(module).is_some()));
    for (from, used) in imports("shared/core") {
        assert!(used.iter().all(|to| rank(to) <= rank(&from)), "{from:?} uses {used:?}");
    }
}

#[test]
fn neither_files_nor_folders_import_each_other_in_a_circle() {
    let found = CRATES
        .iter()
        .flat_map(|name| circles(&imports(name)).into_iter().map(move |it| format!("{name}: {it}")));
    assert_eq!(Vec::from_iter(found), [""; 0]);
}

#[test]
fn no_name_of_a_type_means_two_things() {
    // The simulated world names its things after the real ones.
    let (shipped, simulated) = CRATES.split_at(CRATES.len() - 1);
    for crates in [shipped, simulated] {
        let mut homes = BTreeMap::<_, Vec<_>>::new();
        for (name, (module, source)) in
            crates.iter().flat_map(|name| sources(name).into_iter().map(move |it| (name, it)))
        {
            source
                .types
                .into_iter()
                .for_each(|it| homes.entry(it).or_default().push(format!("{name}/{}", module.join("/"))));
        }
        // Each command has its `Args`.
        homes.retain(|name, homes| homes.len() > 1 && name != "Args");
        assert_eq!(homes, BTreeMap::new());
    }
}
