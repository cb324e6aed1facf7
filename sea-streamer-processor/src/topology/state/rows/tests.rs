use std::collections::BTreeMap;

use proptest::{collection::vec, prelude::*};

use super::super::{Disk, Rows, Store};

#[derive(Clone, Debug)]
enum Step {
    Put(u8, String),
    PutCached(u8, String),
    Delete(std::ops::Range<u8>),
    Read(u8),
    Scan(u8, usize),
    Settle,
    Undo,
    Commit,
    /// The snapshot catches up with the sealed changes, which may then be forgotten.
    Refresh(bool),
}

const KEYS: u8 = 100;

fn step() -> impl Strategy<Value = Step> {
    let key = || prop_oneof![0..3u8, 0..KEYS];
    prop_oneof![
        6 => (key(), ".{0,3}").prop_map(|(key, value)| Step::Put(key, value)),
        12 => (key(), ".{0,3}").prop_map(|(key, value)| Step::PutCached(key, value)),
        2 => (key(), prop_oneof![Just(1), 0..KEYS]).prop_map(|(key, count)| Step::Delete(key..key + count)),
        4 => key().prop_map(Step::Read),
        6 => (key(), prop_oneof![0..4usize, Just(usize::MAX)]).prop_map(|(key, limit)| Step::Scan(key, limit)),
        3 => Just(Step::Settle),
        2 => Just(Step::Undo),
        1 => Just(Step::Commit),
        1 => any::<bool>().prop_map(Step::Refresh),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]
    #[test]
    fn rows_behave_as_one_map_across_commits(steps in vec(step(), 0..200), cache in prop_oneof![0..4000usize, Just(1 << 20)], may_defer: bool) {
        let local = futures::executor::block_on(Disk::temporary(1 << 20).unwrap().claim("task"));
        let (mut model, mut rows, store) = (BTreeMap::new(), Rows::default(), Store::new("s"));
        rows.set_cache_size(cache);
        rows.may_defer = may_defer;
        let mut settled = (model.clone(), 0);
        let filling = (0..KEYS).map(|key| Step::Put(key, String::new())).chain([Step::Commit]);
        for step in filling.chain(steps) {
            let settles = matches!(step, Step::Settle | Step::Commit);
            match step {
                Step::Put(key, value) => {
                    let is_known_new = !model.contains_key(&key) && value.is_empty();
                    let put = if is_known_new { Store::put_new } else { Store::put };
                    put(&store, &mut rows, &store.row(&[key]), &value, 7).unwrap();
                    model.insert(key, value);
                }
                Step::PutCached(key, value) => {
                    store.put_cached(&mut rows, &store.row(&[key]), value.clone(), 7).unwrap();
                    model.insert(key, value);
                }
                Step::Delete(keys) => {
                    let delete = if keys.start % 2 == 0 { Rows::delete } else { Rows::delete_existing };
                    keys.clone().for_each(|key| delete(&mut rows, &store.row(&[key])).unwrap());
                    model.retain(|key, _| !keys.contains(key));
                }
                Step::Read(key) => {
                    let expected = model.get(&key).map(|value| (value.clone(), 7));
                    prop_assert_eq!(&store.get(&rows, &store.row(&[key])).unwrap(), &expected);
                    prop_assert_eq!(store.get_cached(&mut rows, &store.row(&[key])).unwrap(), expected);
                }
                Step::Scan(key, limit) => {
                    let (start, end) = (store.row(&[key]), store.row(&[KEYS - 2]));
                    let found = rows.scan_front(&start, &end, limit).unwrap();
                    prop_assert_eq!(&found, &rows.scan(&start, &end, limit).unwrap());
                    prop_assert_eq!(&found, &rows.scan_again(&store.row(b""), &start, &end, limit).unwrap());
                    let found = found.iter().map(|(key, row)| (key[3], store.decode::<String>(row).unwrap().0));
                    let expected = model.clone().into_iter().filter(|(it, _)| (key..KEYS - 2).contains(it));
                    prop_assert!(found.eq(expected.take(limit)));
                }
                Step::Settle => rows.settle(),
                Step::Undo => {
                    rows.undo(0);
                    model = settled.0.clone();
                    prop_assert_eq!(rows.changed_bytes(), settled.1);
                }
                Step::Commit => {
                    rows.committed = local.snapshot().unwrap();
                    rows.flush().unwrap();
                    local.write(rows.seal().iter().map(|(key, value)| (key, value.map(|it| &it[..])))).unwrap();
                    let stored = Rows::over(local.snapshot().unwrap()).scan(b"s", b"t", usize::MAX).unwrap();
                    let stored = stored.iter().map(|(key, row)| (key[3], store.decode::<String>(row).unwrap().0));
                    prop_assert!(stored.eq(model.clone()));
                }
                Step::Refresh(forgets) => {
                    rows.committed = local.snapshot().unwrap();
                    if forgets {
                        rows.forget_sealed();
                    }
                }
            }
            if settles {
                settled = (model.clone(), rows.changed_bytes());
            }
        }
    }
}
