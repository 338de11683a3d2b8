//! The modules that were called, and which of them holds each weight, layer and other module.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::{Body, Source};
use crate::export::expr::Head;
use crate::export::graph::Graph;
use crate::export::scopes::relative;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Member {
    Weight(usize),
    Layer(usize),
    Module(usize),
}

#[derive(Default)]
pub struct Node {
    pub path: String,
    /// Its scopes.
    pub calls: Vec<usize>,
    /// With their keys, in the order of their first use.
    pub members: IndexMap<Member, String>,
    /// 0 if none of its members is a module.
    pub height: usize,
}

/// The first node is the model.
pub struct Tree {
    pub nodes: Vec<Node>,
    by_path: HashMap<String, usize>,
    owners: HashMap<Member, usize>,
    /// The members that a module other than their owner uses, or reaches through.
    pub reached: HashSet<Member>,
}

impl Tree {
    pub(super) fn new(graph: &Graph, bodies: &[Body]) -> Self {
        let (by_path, owners, reached) = Default::default();
        let mut tree = Self { nodes: Vec::new(), by_path, owners, reached };
        for scope in (0..bodies.len()).filter(|&scope| !bodies[scope].steps.is_empty()) {
            let (path, next) = (&graph.scopes[scope].path, tree.nodes.len());
            let node = *tree.by_path.entry(path.clone()).or_insert(next);
            if node == next {
                tree.nodes.push(Node { path: path.clone(), ..Node::default() });
            }
            tree.nodes[node].calls.push(scope);
        }
        tree.visit(graph, bodies, 0);
        let mut deepest_first = Vec::from_iter(1..tree.nodes.len());
        deepest_first.sort_by_key(|&node| std::cmp::Reverse(tree.nodes[node].path.len()));
        for node in deepest_first {
            let (owner, height) = (tree.owners[&Member::Module(node)], tree.nodes[node].height);
            tree.nodes[owner].height = tree.nodes[owner].height.max(height + 1);
        }
        tree
    }

    pub fn node_of(&self, graph: &Graph, scope: usize) -> usize {
        self.by_path[&graph.scopes[scope].path]
    }

    /// The member that an expression starts with, if any.
    pub fn member(&self, graph: &Graph, head: &Head) -> Option<Member> {
        match *head {
            Head::Weight(weight) => Some(Member::Weight(weight)),
            Head::Layer(layer) => Some(Member::Layer(layer)),
            Head::Source(Source::Scope(scope)) => Some(Member::Module(self.node_of(graph, scope))),
            _ => None,
        }
    }

    /// `member`, the module that holds it, and so on up to one that `node` holds, each with its
    /// owner.
    pub fn route(&self, node: usize, member: Member) -> Vec<(usize, Member)> {
        let owned = |member| Some((*self.owners.get(&member)?, member));
        let outer =
            |&(owner, _): &(usize, Member)| owned(Member::Module(owner)).filter(|_| owner != node);
        std::iter::successors(owned(member), outer).collect()
    }

    fn visit(&mut self, graph: &Graph, bodies: &[Body], scope: usize) {
        let node = self.node_of(graph, scope);
        for part in bodies[scope].steps.iter().flat_map(|step| step.expr.walk()) {
            let Some(member) = self.member(graph, &part.head) else { continue };
            self.adopt(graph, member);
            let route = self.route(node, member);
            if route.len() > 1 {
                self.reached.extend(route.into_iter().map(|(_, member)| member));
            }
            if let Head::Source(Source::Scope(inner)) = part.head {
                self.visit(graph, bodies, inner);
            }
        }
    }

    /// Gives `member` to the innermost module that its key is in.
    fn adopt(&mut self, graph: &Graph, mut member: Member) {
        while member != Member::Module(0) && !self.owners.contains_key(&member) {
            let key = match member {
                Member::Weight(weight) => &graph.weights[weight].key,
                Member::Layer(layer) => &graph.layers[layer].path,
                Member::Module(node) => &self.nodes[node].path,
            };
            let mut paths = key.rmatch_indices('.').map(|(at, _)| &key[..at]);
            let inside =
                paths.find_map(|path| Some((*self.by_path.get(path)?, relative(key, path)?)));
            let (owner, name) = inside.unwrap_or((0, key));
            let name = name.to_owned();
            self.nodes[owner].members.insert(member, name);
            self.owners.insert(member, owner);
            member = Member::Module(owner);
        }
    }
}
