//! The typed handles that build a topology, and what each operator does.

mod aggregated;
mod call;
mod cogroup;
mod deduplicate;
mod fold;
mod foreign;
mod grouped;
mod hopping_count;
mod join;
mod keys;
mod lookup;
mod panes;
mod routes;
mod session;
mod sink;
mod sliding;
mod sort;
mod source;
mod step;
mod stream;
mod table;
mod table_top;
mod top;
mod versioned;
mod window_join;
mod windowed;
mod windows;

pub use aggregated::Aggregated;
pub use call::Calls;
pub use cogroup::Cogroup;
pub use grouped::GroupedTable;
pub use join::JoinWindow;
pub use lookup::GlobalTable;
pub use session::Sessions;
pub use sink::Sink;
pub use source::Source;
pub use step::{Keyed, ListState, MapState, Step, StepSetup, Tick, Timer};
pub use stream::Stream;
pub use table::Table;
pub use versioned::VersionedTable;
pub use windowed::Windowed;
pub use windows::Windows;

macro_rules! opaque_debug {
    ($($name:ident<$($parameter:ident),*>),*) => {$(
        impl<$($parameter),*> std::fmt::Debug for $name<$($parameter),*> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
opaque_debug! {
    Aggregated<V, A>, Cogroup<V, A>, GlobalTable<V>, GroupedTable<V>, Keyed<S, O>, ListState<V>,
    MapState<K, V>, Sessions<V>, Sink<V>, Source<V>, StepSetup<>, Stream<V>, Table<V>, Tick<S, O>,
    VersionedTable<V>, Windowed<V>
}
