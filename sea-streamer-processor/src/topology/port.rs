//! How nodes refer to each other.

pub(super) type NodeId = usize;

/// One of a node's two outputs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Port {
    pub(super) node: NodeId,
    pub(super) is_late: bool,
}
