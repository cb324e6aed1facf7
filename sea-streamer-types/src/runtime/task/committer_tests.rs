use futures::future::join_all;
use proptest::prelude::*;

use super::*;

/// Refuses any transaction with a task whose name starts with "bad", and notes the others.
#[derive(Default)]
struct Server {
    calls: Mutex<usize>,
    transactions: Mutex<Vec<Vec<String>>>,
}

#[async_trait]
impl SessionStore for Server {
    async fn claim(&self, _: &str, _: &str) -> Result<u64> {
        Ok(0)
    }

    async fn prepare(&self, _: &StreamName, _: Option<u32>) -> Result<u32> {
        Ok(1)
    }

    async fn rows_after(&self, _: &str, _: u64) -> Result<Vec<Row>> {
        Ok(Vec::new())
    }

    async fn horizon(&self, _: &str) -> Result<u64> {
        Ok(0)
    }

    async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        *self.calls.lock() += 1;
        let tasks: Vec<_> = writes.iter().map(|write| write.claim.task.clone()).collect();
        assert!(!tasks.iter().any(|task| task == "panic"));
        for (start, kind) in [("bad", ErrorKind::Fenced), ("unknown", ErrorKind::OutcomeUnknown)] {
            if tasks.iter().any(|task| task.starts_with(start)) {
                return Err(Error::new(kind, start));
            }
        }
        self.transactions.lock().push(tasks);
        let version =
            |write: &TaskWrite| write.changes.first().map_or(0, |(key, _)| key.len() as u64);
        Ok(writes.iter().map(|write| Committed { revision: 1, version: version(write) }).collect())
    }
}

/// All at once, each with a row whose key is as long as its place in `tasks`.
fn commit_all(server: &Arc<Server>, tasks: &[String]) -> Vec<Result<u64, ErrorKind>> {
    let committer = Committer::new(server.clone());
    let commit = async |(place, task): (usize, &String)| {
        let (mut task, _) = committer.open_task(task).await.unwrap();
        let result = task.commit(Vec::new(), vec![(vec![0; place].into(), None)]).await;
        result.map(Option::unwrap).map_err(|error| error.kind())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(tokio::task::unconstrained(join_all(tasks.iter().enumerate().map(commit))))
}

proptest! {
    #[test]
    fn only_the_tasks_to_blame_fail_and_the_others_commit_once(
        are_bad in prop::collection::vec(prop::bool::weighted(0.1), 1..60)
    ) {
        let name = |(place, &is_bad)| format!("{}{place}", if is_bad { "bad" } else { "good" });
        let (server, tasks) = (Arc::default(), Vec::from_iter(are_bad.iter().enumerate().map(name)));
        let expected = (0..).zip(&are_bad).map(|(place, &bad)| if bad { Err(ErrorKind::Fenced) } else { Ok(place) });
        prop_assert_eq!(commit_all(&server, &tasks), Vec::from_iter(expected));
        let good: Vec<_> = tasks.iter().filter(|task| task.starts_with("good")).cloned().collect();
        prop_assert_eq!(server.transactions.lock().concat(), good);
        prop_assert!(are_bad.contains(&true) || *server.calls.lock() == 1);
    }
}

#[test]
fn an_unknown_outcome_is_everybodys_and_is_never_repeated() {
    for culprit in ["unknown", "panic"] {
        let server = Arc::default();
        let results = commit_all(&server, &["a", culprit, "b"].map(String::from));
        assert_eq!((results, *server.calls.lock()), (vec![Err(ErrorKind::OutcomeUnknown); 3], 1));
    }
}

#[test]
fn two_holders_of_one_task_never_share_a_transaction() {
    let server = Arc::default();
    commit_all(&server, &["a", "b", "a"].map(String::from));
    assert_eq!(*server.transactions.lock(), [vec!["a", "b"], vec!["a"]]);
}

/// Commits jointly for all, at the same time as the second commits for itself.
fn commit_jointly(server: &Arc<Server>, names: [&str; 3]) -> Outcomes {
    let committer = Committer::new(server.clone());
    let kind = |error: Error| error.kind();
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let opened = join_all(names.map(|name| committer.open_task(name))).await;
        let (mut tasks, claims): (Vec<_>, Vec<_>) = opened.into_iter().map(Result::unwrap).unzip();
        let mut joint = committer.joint(&claims[0], &claims[1..]);
        let (joint, own) = tokio::join!(
            joint.commit(Vec::new(), Vec::new()),
            tasks[1].commit(Vec::new(), vec![("key".into(), None)])
        );
        Outcomes {
            joint: joint.map(drop).map_err(kind),
            own: own.map_err(kind),
            revisions: claims
                .iter()
                .map(|claim| claim.check().map(|()| claim.current().revision).map_err(kind))
                .collect(),
        }
    })
}

struct Outcomes {
    joint: Result<(), ErrorKind>,
    own: Result<Option<u64>, ErrorKind>,
    revisions: Vec<Result<u64, ErrorKind>>,
}

#[test]
fn a_joint_commit_checks_each_claim_once_and_moves_its_revision() {
    let server = Arc::default();
    let Outcomes { joint, own, revisions } = commit_jointly(&server, ["a", "b", "c"]);
    assert_eq!((joint, own, revisions), (Ok(()), Ok(Some(3)), vec![Ok(1); 3]));
    assert_eq!(*server.transactions.lock(), [["a", "b", "c"]]);
}

#[test]
fn a_joint_commit_that_is_fenced_spends_no_claim() {
    let Outcomes { joint, own, revisions } = commit_jointly(&Arc::default(), ["a", "b", "bad"]);
    assert_eq!((joint, own), (Err(ErrorKind::Fenced), Ok(Some(3))));
    assert_eq!(revisions, [Ok(0), Ok(1), Ok(0)]);
}

#[test]
fn a_joint_commit_with_an_unknown_outcome_spends_them_all() {
    let Outcomes { revisions, .. } = commit_jointly(&Arc::default(), ["a", "b", "unknown"]);
    assert_eq!(revisions, [Err(ErrorKind::OutcomeUnknown); 3]);
}

#[test]
fn nothing_is_committed_in_the_name_of_a_closed_task() {
    let server = Arc::<Server>::default();
    let committer = Committer::new(server.clone());
    let refusal = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let (_, claim) = committer.open_task("a").await.unwrap();
        committer.joint(&claim, &[]).commit(Vec::new(), Vec::new()).await.unwrap_err()
    });
    assert_eq!((refusal.kind(), *server.calls.lock()), (ErrorKind::Closed, 0));
}
