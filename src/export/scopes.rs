//! The calls of PyTorch's modules that a program's nodes were recorded in.

use std::fmt;
use std::ops::Deref;

/// Calls that are nested deeper count as part of their caller.
const MAX_DEPTH: usize = 64;
const MAX_PATH_BYTES: usize = 1024;

/// One call of a module.
#[derive(Default)]
pub struct Scope {
    pub parent: usize,
    pub path: String,
    /// With its Python module, such as `torch.nn.modules.linear.Linear`.
    pub class: String,
    /// Tells calls of one module apart.
    call: String,
}

/// The first is the call of the model, and each comes after its parent.
pub struct Scopes {
    all: Vec<Scope>,
    /// The calls that have not returned, but for the first.
    open: Vec<usize>,
}

impl Default for Scopes {
    fn default() -> Self {
        Self { all: vec![Scope::default()], open: Vec::new() }
    }
}

impl Deref for Scopes {
    type Target = [Scope];

    fn deref(&self) -> &[Scope] {
        &self.all
    }
}

impl Scopes {
    pub fn current(&self) -> usize {
        self.open.last().copied().unwrap_or(0)
    }

    /// `scope`, its caller, and so on up to the model.
    pub fn chain(&self, scope: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(scope), |&at| (at > 0).then(|| self.all[at].parent))
    }

    /// Moves to a node's `nn_module_stack`, which lists `call,path,class` with semicolons between.
    ///
    /// A module that is not inside its caller counts as part of it, as does a parametrization.
    pub fn enter(&mut self, stack: &str) {
        let (mut depth, mut parent) = (0, 0);
        for (call, path, class) in stack.split(';').filter_map(entry) {
            if path.is_empty() && self.all[0].class.is_empty() {
                self.all[0].class = class.into();
            }
            let name = relative(path, &self.all[parent].path);
            if name.is_none_or(|name| name.split('.').any(|part| part == "parametrizations"))
                || depth == MAX_DEPTH
                || path.len() > MAX_PATH_BYTES
            {
                continue;
            }
            let is_same = |scope: &Scope| scope.call == call && scope.path == path;
            if !self.open.get(depth).is_some_and(|&open| is_same(&self.all[open])) {
                self.open.truncate(depth);
                self.open.push(self.all.len());
                let [call, path, class] = [call, path, class].map(String::from);
                self.all.push(Scope { parent, path, class, call });
            }
            (depth, parent) = (depth + 1, self.open[depth]);
        }
        self.open.truncate(depth);
    }
}

fn entry(text: &str) -> Option<(&str, &str, &str)> {
    let (names, class) = text.rsplit_once(',')?;
    // The call repeats the path, so of the commas that a name may hold this is the middle one.
    let (at, _) = names.match_indices(',').nth(names.matches(',').count() / 2)?;
    Some((&names[..at], &names[at + 1..], class))
}

/// What follows `path` in `key`, if that is inside it.
pub fn relative<'a>(key: &'a str, path: &str) -> Option<&'a str> {
    let rest = if path.is_empty() { key } else { key.strip_prefix(path)?.strip_prefix('.')? };
    Some(rest).filter(|rest| !rest.is_empty())
}

impl Scope {
    pub fn class_name(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = if self.path.is_empty() { "the model" } else { &self.path };
        write!(f, "{} ({})", path.escape_debug(), self.class_name().escape_debug())
    }
}
