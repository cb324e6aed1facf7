//! What a member does when its server fails it, on a paused clock.

use std::time::Duration;

use sea_streamer::{
    Consumer, ConsumerOptions, Error, ErrorKind, Health, Mode, ProducerOptions, ShardId, Status,
    Streamer,
};
use sea_streamer_testkit::{Call, Fault, Faults, eventually, sim::Server};
use tokio::time::{Instant, sleep, timeout};

const LEASE: Duration = Duration::from_secs(10);

struct Scene {
    server: Server,
    faults: Faults,
}

impl Scene {
    /// The stream `numbers`, with a thousand messages.
    async fn new() -> Self {
        let scene = Self { server: Server::new(false), faults: Faults::new() };
        scene.send(1000).await;
        scene
    }

    fn streamer(&self) -> impl Streamer {
        self.server.connect("sim://server".parse().unwrap()).unwrap()
    }

    async fn send(&self, count: u32) {
        let producer = self.streamer().producer("numbers", ProducerOptions::new()).await.unwrap();
        for number in 0..count {
            producer.send(number.to_string()).await.unwrap();
        }
        producer.close().await.unwrap();
    }

    async fn member(&self, options: ConsumerOptions) -> Consumer {
        let streamer = self.faults.wrap(&self.streamer());
        streamer.consumer(&["numbers"], options.group("group").lease(LEASE)).await.unwrap()
    }

    fn position(&self) -> Option<u64> {
        self.server.position(&ShardId::new("numbers", 0), "group")?.next.as_u64()
    }
}

async fn take_and_ack(consumer: &mut Consumer) {
    let message = consumer.next().await.unwrap().unwrap();
    consumer.ack(&message);
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_cut_off_stops_when_its_lease_ends() {
    for fault in [Fault::Hold, Fault::Delay(LEASE * 9 / 10)] {
        let scene = Scene::new().await;
        let mut member = scene.member(ConsumerOptions::new()).await;
        take_and_ack(&mut member).await;
        sleep(LEASE).await;
        scene.faults.once(Call::Lease, Fault::Fail(Error::new(ErrorKind::Unavailable, "refused")));
        scene.faults.once(Call::Lease, fault);
        for call in [Call::Lease, Call::Commit, Call::Lookup, Call::Read] {
            scene.faults.always(call, Fault::Hold);
        }
        let cut = Instant::now();
        while timeout(LEASE, take_and_ack(&mut member)).await.is_ok() {
            // A renewal that was slow to arrive counts from when it was sent, a second or so after the cut.
            assert!(
                cut.elapsed() <= LEASE + Duration::from_secs(2),
                "a message came after {:?}",
                cut.elapsed()
            );
            sleep(Duration::from_millis(100)).await;
        }
        scene.faults.clear();
        take_and_ack(&mut member).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_has_failed_commits_and_leaves_without_being_dropped() {
    let scene = Scene::new().await;
    let mut member =
        scene.member(ConsumerOptions::new().commit_interval(Duration::from_secs(3600))).await;
    for _ in 0..1000 {
        take_and_ack(&mut member).await;
    }
    sleep(Duration::from_secs(1)).await;
    scene.faults.once(Call::Read, Fault::Fail(Error::new(ErrorKind::Backend, "a bad entry")));
    scene.send(1).await;
    // What came before the failure is still delivered, and its acknowledgement still counts.
    sleep(LEASE).await;
    take_and_ack(&mut member).await;
    assert_eq!(member.next().await.unwrap_err().kind(), ErrorKind::Backend);

    eventually(async || scene.streamer().describe_group("group").await.unwrap().members.is_empty())
        .await;
    assert_eq!((scene.position(), member.assignment()), (Some(1001), vec![]));
    member.commit().await.unwrap();
    member.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn every_outage_of_commits_shows_in_health() {
    let (scene, health) = (Scene::new().await, Health::new());
    let mut member = scene.member(ConsumerOptions::new().health(&health)).await;
    for outage in 1..=3 {
        scene
            .faults
            .always(Call::Commit, Fault::Fail(Error::new(ErrorKind::Unavailable, "no room")));
        take_and_ack(&mut member).await;
        eventually(async || matches!(health.status(), Status::Degraded(_))).await;
        scene.faults.clear();
        eventually(async || scene.position() == Some(outage)).await;
        assert!(health.is_ready());
    }
}

#[test]
fn every_outage_of_commits_is_logged() {
    let faults = Faults::new();
    let connect = async {
        faults.wrap(&Server::new(false).connect("sim://server".parse().unwrap()).unwrap())
    };
    sea_streamer_testkit::run(connect, async |fixture| {
        fixture.send_numbers("numbers", 0..3).await;
        let mut member = fixture.reader("numbers", ConsumerOptions::new().group("group")).await;
        for outage in 1..=3 {
            member.commit().await.unwrap();
            faults.once(Call::Commit, Fault::Fail(Error::new(ErrorKind::Unavailable, "no room")));
            take_and_ack(&mut member).await;
            member.commit().await.unwrap();
            assert_eq!(fixture.log().matches("committing failed").count(), outage);
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_resumable_consumer_stores_an_expired_position_again() {
    let scene = Scene::new().await;
    let mut consumer = scene.member(ConsumerOptions::new().mode(Mode::Resumable)).await;
    take_and_ack(&mut consumer).await;
    consumer.commit().await.unwrap();
    scene.streamer().delete_group("group").await.unwrap();
    eventually(async || scene.position() == Some(1)).await;
}
