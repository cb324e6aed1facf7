//! A topology as text and as Mermaid.

use std::fmt::{self, Write};

use sea_streamer_types::StreamUrl;

use super::{
    Topology,
    graph::{Graph, Node, Role},
};

/// A URL is shown without its secrets.
fn caption(node: &Node) -> String {
    match (&node.role, &node.store) {
        (Role::Source(url, _) | Role::Sink(url), _) => {
            format!(
                "{} {}",
                node.label,
                url.parse::<StreamUrl>().map_or("(a bad URL)".into(), |url| url.to_string())
            )
        }
        (Role::Repartition(name), _) => format!("{} {name:?}", node.label),
        (_, Some(store)) => format!("{} {:?}", node.label, store.name()),
        _ => node.label.clone(),
    }
}

/// Each stage's nodes, with their numbers.
fn by_stage(graph: &Graph) -> Vec<Vec<(usize, &Node)>> {
    let stages = graph.stages();
    let members =
        |first| graph.nodes.iter().enumerate().filter(|(id, _)| stages[*id] == first).collect();
    (0..stages.len()).filter(|&id| stages[id] == id).map(members).collect()
}

/// The nodes that one reads from, each with what is special about that.
fn origins(node: &Node) -> impl Iterator<Item = (usize, Option<&str>)> {
    let parents = node.parents.iter().map(|port| (port.node, port.is_late.then_some("late")));
    parents.chain(node.global.map(|table| (table, Some("lookup"))))
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, stage) in by_stage(&self.0.lock()).iter().enumerate() {
            writeln!(f, "stage {number}")?;
            for (id, node) in stage {
                write!(f, "  {id}: {}", caption(node))?;
                for (place, (origin, note)) in origins(node).enumerate() {
                    write!(f, "{} {origin}", if place == 0 { " <-" } else { "," })?;
                    note.map_or(Ok(()), |note| write!(f, " ({note})"))?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

impl Topology {
    /// The topology as a Mermaid flowchart.
    pub fn to_mermaid(&self) -> String {
        let (graph, mut chart) = (self.0.lock(), "flowchart TD\n".to_owned());
        let escape = |c: char| match c.is_alphanumeric() || " ._-:/?=,".contains(c) {
            true => c.to_string(),
            false => format!("#{};", u32::from(c)),
        };
        for (number, stage) in by_stage(&graph).iter().enumerate() {
            _ = writeln!(chart, "  subgraph stage{number} [stage {number}]");
            for (id, node) in stage {
                let (open, close) = if node.store.is_some() { ("[(", ")]") } else { ("[", "]") };
                _ = writeln!(
                    chart,
                    "    n{id}{open}\"{}\"{close}",
                    caption(node).chars().map(escape).collect::<String>()
                );
            }
            chart.push_str("  end\n");
        }
        for (id, node) in graph.nodes.iter().enumerate() {
            for (origin, note) in origins(node) {
                let arrow = note.map_or("-->".to_owned(), |note| format!("-.->|{note}|"));
                _ = writeln!(chart, "  n{origin} {arrow} n{id}");
            }
        }
        chart
    }
}
